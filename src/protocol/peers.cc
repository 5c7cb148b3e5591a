#include "protocol/peers.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/error.h"
#include "core/text.h"
#include "protocol/handshake.h"

namespace kvlane::protocol {
namespace {

// Often enough that a few may come late.
Duration heartbeat_interval(const Hello& hello) {
  return std::max(Duration(1), Duration(hello.peer_timeout_ms / 4));
}

Error out_of_turn(std::string_view what) {
  return fail(ErrorKind::corrupt, "{} came out of turn", what);
}

Result<> check_hello(const Hello& hello) {
  KVLANE_TRY(check_range("peer_timeout_ms", hello.peer_timeout_ms, 1, kMaxDuration.count()));
  KVLANE_TRY(check_range("lease_ms", hello.lease_ms, 0, kMaxDuration.count()));
  KVLANE_TRY(check_label("address", hello.address));
  const Capacity& capacity = hello.capacity;
  if (capacity.slot_bytes % kPlainSlotBytes != 0)
    return invalid("slot_bytes is no multiple of {}", kPlainSlotBytes);
  KVLANE_TRY(check_range("window", capacity.window, kPlainWindow, 1 << 20));
  KVLANE_TRY(check_range("cards", capacity.cards, 1, 1 << 20));
  KVLANE_TRY(check_range("lanes_per_card", capacity.lanes_per_card, 1, 1 << 20));
  KVLANE_TRY(check_range("most_links", capacity.most_links, 1, 1 << 20));
  return hello.cache.layers.empty() ? hello.cache.check_ranks() : hello.cache.check();
}

// Without a secret a caller's word counts for little, so only its own host is ever dialed.
std::string probe_address(const std::string& caller, const Hello& hello, const Secret& secret) {
  if (secret) return hello.address;
  return fmt::format("{}:{}", host_of(caller), hello.address.substr(hello.address.rfind(':') + 1));
}

Result<std::shared_ptr<const Plan>> make_plan(const Peer& prefill, const LocalCache& cache) {
  if (!prefill.terms.transport) return prefill.terms.transport.error();
  if (prefill.hello->cache.layers.empty() || cache.description.layers.empty())
    return invalid("one of the two agents has no cache");
  KVLANE_ASSIGN(Plan plan, Plan::make(prefill.hello->cache, cache));
  if (!prefill.terms.heals && !plan.is_plain()) {
    return fail(ErrorKind::unsupported,
                "it is of kvlane's first release, which knows no context parallelism, and no group "
                "that is chunked or doesn't skip; upgrade it");
  }
  return std::make_shared<const Plan>(std::move(plan));
}

}  // namespace

Peers::Peers(const Config& config, Actions& actions)
    : config_(config),
      actions_(actions),
      own_hello_{.incarnation = config.incarnation,
                 .address = config.address,
                 .peer_timeout_ms = config.peer_timeout.count(),
                 .transports = config.transports,
                 .locality = config.locality,
                 .cache = config.cache->description,
                 .allow_lossy = config.allow_lossy,
                 .direct = config.direct,
                 .capacity = config.capacity,
                 .lease_ms = config.lease.count()} {}

template <class End>
Result<End*> Peers::add(Time now, const std::string& address, bool beyond_limit) {
  if (!beyond_limit && peers_.size() >= kMaxPeers) {
    return fail(ErrorKind::exhausted, "the agent has reached its limit of {} peers", kMaxPeers);
  }
  End& peer = peers_[++last_id_].emplace<End>();
  peer.id = peer.socket = sockets_[last_id_] = last_id_;
  peer.address = address;
  peer.heard_at = now;
  peer.one_link = peers_.size() > config_.striped_peers;
  set_timer(peer);
  return &peer;
}

Result<PeerId> Peers::dial(Time now, const std::string& address, Incarnation incarnation,
                           bool beyond_limit) {
  if (const auto found = dialed_.find({address, incarnation}); found != dialed_.end()) {
    return found->second;
  }
  KVLANE_ASSIGN(PrefillPeer * peer, add<PrefillPeer>(now, address, beyond_limit));
  peer->wanted_incarnation = incarnation;
  dialed_[{address, incarnation}] = peer->id;
  call(*peer, address, incarnation, {.session = peer->id}, peer->card = detour_to(*peer));
  return peer->id;
}

Hello Peers::hello_for(const Peer& peer) const {
  Hello hello = own_hello_;
  if (peer.one_link) hello.capacity.cards = hello.capacity.most_links = 1;
  return hello;
}

void Peers::call(const Peer& peer, const std::string& address, Incarnation wanted,
                 Resumption resumption, std::optional<std::int64_t> card) {
  actions_.emplace_back(Dial{peer.socket, address, wanted, card});
  Hello hello = hello_for(peer);
  hello.wanted_incarnation = wanted;
  hello.resumption = resumption;
  actions_.emplace_back(Send{peer.socket, std::move(hello)});
}

void Peers::hang_up(Peer& peer, std::optional<Error> reason) {
  if (sockets_.erase(peer.socket) == 0) return;
  actions_.emplace_back(HangUp{std::exchange(peer.socket, 0), std::move(reason)});
}

Result<PeerId> Peers::accept(Time now, const std::string& address) {
  KVLANE_ASSIGN(const Peer* peer, add<DecodePeer>(now, address, /*beyond_limit=*/false));
  return peer->id;
}

Peer* Peers::find(PeerId id) {
  if (Peer* peer = prefill(id)) return peer;
  return decode(id);
}

Peer* Peers::behind(SocketId socket) {
  const auto found = sockets_.find(socket);
  return found == sockets_.end() ? nullptr : find(found->second);
}

std::vector<PeerId> Peers::ids() const {
  std::vector<PeerId> all;
  all.reserve(peers_.size());
  for (const auto& [id, peer] : peers_) all.push_back(id);
  return all;
}

void Peers::send(PeerId id, Message message) {
  Peer* peer = find(id);
  if (peer == nullptr) return;
  if ((!peer->hello || peer->terms.heals) && Session::is_numbered(message))
    peer->session.sent(message);
  if (!peer->away) actions_.emplace_back(Send{peer->socket, std::move(message)});
}

Result<> Peers::heard(Time now, Peer& peer, const Message& message) {
  peer.heard_at = now;
  if (!peer.terms.heals) return {};
  if (const auto* heartbeat = std::get_if<Heartbeat>(&message))
    KVLANE_TRY(peer.session.acknowledge(heartbeat->received));
  if (Session::is_numbered(message) && peer.session.count_received()) send_heartbeat(now, peer);
  return peer.session.check_room();
}

Result<> Peers::check(const Peer& peer, const Hello& hello, bool right_agent) const {
  if (peer.hello && !peer.away) return out_of_turn("a second hello");
  if (!hello.speaks_our_version()) {
    return fail(ErrorKind::unsupported,
                "one side speaks wire versions {} to {} and the other {} to {}; upgrade the older",
                hello.oldest_version, hello.version, own_hello_.oldest_version, own_hello_.version);
  }
  if (!right_agent) return another_agent_has_the_port();
  if (const auto checked = check_hello(hello); !checked)
    return fail(ErrorKind::corrupt, "bad hello: {}", checked.error().message);
  return {};
}

void Peers::greet(Time now, Peer& peer, Hello hello) {
  peer.heartbeat_at = now + heartbeat_interval(hello);
  peer.hello = std::move(hello);
  if (!peer.terms.heals) peer.session = {};
  set_timer(peer);
}

Result<> Peers::on_hello(Time now, PrefillPeer& peer, Hello hello) {
  const Incarnation wanted = peer.hello ? peer.hello->incarnation : peer.wanted_incarnation;
  KVLANE_TRY(check(peer, hello, wanted == 0 || wanted == hello.incarnation));
  if (peer.away) return resume(now, peer, hello.resumption.received);
  peer.terms = choose_channel(hello, hello_for(peer));
  peer.lease = Duration(hello.lease_ms);
  greet(now, peer, std::move(hello));
  // A mismatch fails pulls, not the connection, which still has to carry their waivers.
  peer.binding.plan = make_plan(peer, *config_.cache);
  return {};
}

Result<> Peers::on_hello(Time now, DecodePeer& peer, Hello hello) {
  const Incarnation wanted = hello.wanted_incarnation;
  KVLANE_TRY(check(peer, hello, wanted == 0 || wanted == config_.incarnation));
  if (hello.resumption.probe) return answer_probe(peer, hello);
  if (hello.resumption.attempt != 0) return take_back(now, peer, hello);
  peer.terms = choose_channel(hello_for(peer), hello);
  if (peer.terms.heals &&
      !sessions_.try_emplace({hello.incarnation, hello.resumption.session}, peer.id).second)
    return out_of_turn("a session's first hello");
  peer.lease = config_.lease;
  peer.probed_at = probe_address(peer.address, hello, config_.secret);
  peer.address = printable(hello.address);
  greet(now, peer, std::move(hello));
  send(peer.id, hello_for(peer));
  return {};
}

Result<> Peers::open_links(Peer& peer) {
  if (!peer.terms.transport) return peer.terms.transport.error();
  if (peer.links.opened()) return {};
  const bool sender = decode(peer.id) != nullptr;
  for (std::int64_t index = 0; index < peer.terms.links; ++index) {
    peer.links.all.push_back({{peer.id, index}});
    actions_.emplace_back(OpenLink{{peer.id, index}, sender, peer.terms});
  }
  return {};
}

bool Peers::prepare_links(PrefillPeer& peer) {
  if (!std::exchange(peer.binding.sent_plan, true)) {
    send(peer.id, UsePlan{**peer.binding.plan});
    std::ignore = open_links(peer);  // There is no plan without a transport.
  }
  return !peer.terms.direct() || peer.binding.source;
}

std::uint64_t Peers::share_scales(PrefillPeer& peer, const ScaleSet& scales) {
  PullBinding& binding = peer.binding;
  const Plan& plan = **binding.plan;
  if (binding.sent_scales != scales.id && plan.narrows(peer.hello->cache)) {
    binding.sent_scales = scales.id;
    send(peer.id, UseScales{scales_of(plan, {config_.cache->description, scales}), scales.id});
  }
  return binding.sent_scales;
}

void Peers::warn_of_loss(PrefillPeer& peer, std::string_view loss) {
  if (std::exchange(peer.binding.warned_of_loss, true)) return;
  actions_.emplace_back(Warn{fmt::format(
      "peer {}: {} is lossy; to refuse that, turn allow_lossy off", peer.address, loss)});
}

void Peers::warn_of_packing(PrefillPeer& peer, std::string_view why) {
  if (std::exchange(peer.binding.warned_of_packing, true)) return;
  actions_.emplace_back(
      Warn{fmt::format("peer {}: hand-offs are packed, and not direct: {}", peer.address, why)});
}

Result<> Peers::on_scales(DecodePeer& peer, UseScales scales) {
  if (peer.binding.plan == nullptr) return out_of_turn("a set of scales");
  if (const auto checked = check_plan_scales(*peer.binding.plan, scales.scales); !checked) {
    return fail(ErrorKind::corrupt, "bad scales: {}", checked.error().message);
  }
  peer.binding.wire_scales = std::move(scales);
  return {};
}

Result<> Peers::on_plan(DecodePeer& peer, Plan plan) {
  if (peer.binding.plan != nullptr) return out_of_turn("a second plan");
  if (const auto checked = plan.check(config_.cache->description); !checked) {
    return fail(ErrorKind::corrupt, "bad plan: {}", checked.error().message);
  }
  KVLANE_TRY(open_links(peer));
  peer.binding.plan = std::make_shared<const Plan>(std::move(plan));
  return {};
}

void Peers::send_heartbeat(Time now, Peer& peer) {
  Heartbeat heartbeat{.received = peer.session.received()};
  if (const DecodePeer* puller = decode(peer.id)) {
    heartbeat.chunks = puller->backlog ? 1 : 0;
    for (const LinkState& link : peer.links.all) {
      heartbeat.chunks += link.chunks;
      heartbeat.by_link.push_back(link.chunks);
    }
  }
  send(peer.id, std::move(heartbeat));
  peer.heartbeat_at = now + heartbeat_interval(*peer.hello);
}

void Peers::set_timer(const Peer& peer) {
  timers_.set(peer.id, peer.away
                           ? std::min(peer.away->until, peer.away->next_try)
                           : std::min(peer.heard_at + config_.peer_timeout, peer.heartbeat_at));
}

Result<> Peers::tick(Time now, Peer& peer) {
  if (!peer.away && now >= peer.heard_at + config_.peer_timeout) {
    const Error silent =
        fail(ErrorKind::peer_lost, "nothing was heard for {} ms", config_.peer_timeout.count());
    // The loss may have begun just before the next heartbeat was due.
    const Time until =
        peer.heard_at + std::min(config_.peer_timeout / 4, peer.lease / 3) + peer.lease;
    if (!peer.terms.heals || now >= until) return silent;
    begin_absence(now, peer, silent, until);
  }
  if (peer.away) {
    KVLANE_TRY(look_for(now, peer));
  } else if (now >= peer.heartbeat_at) {
    send_heartbeat(now, peer);
  }
  set_timer(peer);
  return {};
}

std::vector<std::pair<PeerId, Error>> Peers::tick(Time now) {
  std::vector<std::pair<PeerId, Error>> lost;
  while (const auto id = timers_.pop_due(now)) {
    if (const auto kept = tick(now, *find(*id)); !kept) lost.emplace_back(*id, kept.error());
  }
  return lost;
}

void Peers::remove(PeerId id, std::optional<Error> reason) {
  Peer& peer = *find(id);
  hang_up(peer, std::move(reason));
  for (const LinkState& link : peer.links.all) {
    if (link.has_end()) actions_.emplace_back(CloseLink{link.id});
  }
  if (const PrefillPeer* dialed = prefill(id)) {
    dialed_.erase({dialed->address, dialed->wanted_incarnation});
  } else if (peer.hello && peer.terms.heals) {
    sessions_.erase({peer.hello->incarnation, peer.hello->resumption.session});
  }
  timers_.clear(id);
  peers_.erase(id);
}

}  // namespace kvlane::protocol
