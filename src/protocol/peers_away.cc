// The half of Peers that outlasts a lost connection. Decode dials again, and the session goes on.
// A socket ends alike whether it was reset or its process has died. So meanwhile prefill probes
// decode's own port, where a dead process is refused.
#include <algorithm>

#include "core/error.h"
#include "protocol/peers.h"

namespace kvlane::protocol {
namespace {

constexpr Duration kFirstPause{10};
constexpr Duration kLongestPause{500};
// Decode has usually come back by then.
constexpr Duration kBeforeFirstProbe{100};
// Enough for a handshake across the world. The kernel's own next try would be later.
constexpr Duration kLongestTry{2500};

// No wait takes more than a part of a short lease.
Duration within_lease(Duration wanted, const Peer& peer) {
  return std::min(wanted, peer.lease / 4 + Duration(1));
}

}  // namespace

Result<> Peers::on_broken(Time now, Peer& peer, const Error& error, bool refused) {
  if (!peer.away) {
    if (error.kind != ErrorKind::peer_lost || !peer.terms.heals) return error;
    begin_absence(now, peer, error, now + peer.lease);
    return tick(now, peer);
  }
  Absence& away = *peer.away;
  const PrefillPeer* dialed = prefill(peer.id);
  // On a detour, a firewall is likelier to refuse.
  if ((refused && (dialed == nullptr || !dialed->card)) || error.kind == ErrorKind::expired) {
    return fail(ErrorKind::peer_lost, "{}, and {}", away.why.message,
                refused ? "nothing listens there any more" : "it has restarted or has given up");
  }
  if (error.kind != ErrorKind::peer_lost && error.kind != ErrorKind::exhausted && dialed != nullptr)
    return error;
  hang_up(peer, std::nullopt);
  away.next_try = now + within_lease(away.pause, peer);
  away.pause = std::min(2 * away.pause, kLongestPause);
  set_timer(peer);
  return {};
}

// Linux answers for any of its addresses on any of its interfaces.
std::optional<std::int64_t> Peers::detour_to(const PrefillPeer& peer) const {
  if (!config_.home_card || !is_down(*config_.home_card) ||
      host_of(peer.address) == host_of(config_.address))
    return std::nullopt;
  for (std::int64_t card = 0; card < config_.capacity.cards; ++card) {
    if (!is_down(card)) return card;
  }
  return std::nullopt;
}

void Peers::set_card(Time now, std::int64_t card, const Result<>& state) {
  cards_down_.erase(card);
  if (state) return;
  cards_down_.insert(card);
  for (const auto& [key, id] : dialed_) {
    PrefillPeer& peer = *prefill(id);
    if (!peer.terms.heals ||
        (peer.card ? peer.card != card : config_.home_card != card || !detour_to(peer)))
      continue;
    if (!peer.away)
      begin_absence(now, peer, {ErrorKind::peer_lost, state.error().message}, now + peer.lease);
    peer.away->next_try = now;
    set_timer(peer);
  }
}

void Peers::begin_absence(Time now, Peer& peer, const Error& why, Time until) {
  hang_up(peer, peer.blame(why));
  peer.away = Absence{.why = why, .until = until, .next_try = now, .pause = kFirstPause};
  if (decode(peer.id) == nullptr) return;
  peer.away->next_try += within_lease(kBeforeFirstProbe, peer);
  peer.away->pause = kBeforeFirstProbe;
}

Result<> Peers::look_for(Time now, Peer& peer) {
  Absence& away = *peer.away;
  if (now >= away.until) {
    return fail(ErrorKind::peer_lost, "{}, and it didn't come back within the lease of {} ms",
                away.why.message, peer.lease.count());
  }
  if (now < away.next_try) return {};
  hang_up(peer, std::nullopt);
  sockets_[peer.socket = ++last_id_] = peer.id;
  away.next_try = now + within_lease(kLongestTry, peer);
  if (const DecodePeer* puller = decode(peer.id)) {
    call(peer, puller->probed_at, peer.hello->incarnation,
         {.session = peer.hello->resumption.session, .probe = true});
  } else {
    // A detour and the routes take turns, since either may lead nowhere.
    const auto detour = detour_to(*prefill(peer.id));
    std::optional<std::int64_t>& card = prefill(peer.id)->card;
    card = card == detour && away.tries != 0 ? std::nullopt : detour;
    ++away.tries;
    call(peer, peer.address, peer.hello->incarnation,
         {peer.id, ++peer.attempt, peer.session.received()}, card);
  }
  return {};
}

Result<> Peers::answer_probe(DecodePeer& caller, const Hello& hello) {
  if (prefill(hello.resumption.session) == nullptr)
    send(caller.id, Goodbye{{ErrorKind::expired, "the session is over"}});
  remove(caller.id, std::nullopt);
  return {};
}

Result<> Peers::take_back(Time now, DecodePeer& caller, const Hello& hello) {
  const Resumption& wish = hello.resumption;
  const auto found = sessions_.find({hello.incarnation, wish.session});
  if (found == sessions_.end())
    return fail(ErrorKind::peer_lost, "prefill had given the connection up");
  Peer& peer = *find(found->second);
  // Tries that decode has abandoned wait in the kernel while this process is frozen.
  if (wish.attempt > peer.attempt) {
    KVLANE_TRY(peer.session.acknowledge(wish.received));
    peer.attempt = wish.attempt;
    hang_up(peer, std::nullopt);
    sockets_[peer.socket = std::exchange(caller.socket, 0)] = peer.id;
    Hello answer = own_hello_;
    answer.resumption.received = peer.session.received();
    actions_.emplace_back(Send{peer.socket, std::move(answer)});
    KVLANE_TRY(resume(now, peer, wish.received));
  }
  remove(caller.id, std::nullopt);
  return {};
}

Result<> Peers::resume(Time now, Peer& peer, std::int64_t received) {
  KVLANE_TRY(peer.session.acknowledge(received));
  for (const Message& message : peer.session.unacknowledged())
    actions_.emplace_back(Send{peer.socket, message});
  peer.away.reset();
  peer.heard_at = now;
  peer.heartbeat_at = now + Duration(1);
  // What kept the connection silent may have held up the links too.
  for (LinkState& link : peer.links.all) link.owes_since.reset();
  if (peer.links.outage) peer.links.outage->since = now;
  set_timer(peer);
  actions_.emplace_back(Resumed{Resumed::What::connection});
  return {};
}

}  // namespace kvlane::protocol
