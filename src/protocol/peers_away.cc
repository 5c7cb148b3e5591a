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
  if (refused || error.kind == ErrorKind::expired) {
    return fail(ErrorKind::peer_lost, "{}, and {}", away.why.message,
                refused ? "nothing listens there any more" : "it has restarted or has given up");
  }
  if (error.kind != ErrorKind::peer_lost && prefill(peer.id) != nullptr) return error;
  hang_up(peer, std::nullopt);
  away.next_try = now + within_lease(away.pause, peer);
  away.pause = std::min(2 * away.pause, kLongestPause);
  set_timer(peer);
  return {};
}

void Peers::begin_absence(Time now, Peer& peer, const Error& why, Time until) {
  hang_up(peer, peer.blame(why));
  peer.away = Absence{why, until, now, kFirstPause};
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
    call(peer.socket, puller->probed_at, peer.hello->incarnation,
         {.session = peer.hello->resumption.session, .probe = true});
  } else {
    call(peer.socket, peer.address, peer.hello->incarnation,
         {peer.id, ++peer.attempt, peer.session.received()});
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
