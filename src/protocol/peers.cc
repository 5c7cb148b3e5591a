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
  KVLANE_TRY(check_label("address", hello.address));
  const Capacity& capacity = hello.capacity;
  if (capacity.slot_bytes % kPlainSlotBytes != 0)
    return invalid("slot_bytes is no multiple of {}", kPlainSlotBytes);
  KVLANE_TRY(check_range("window", capacity.window, kPlainWindow, 1 << 20));
  KVLANE_TRY(check_range("cards", capacity.cards, 1, 1 << 20));
  KVLANE_TRY(check_range("lanes_per_card", capacity.lanes_per_card, 1, 1 << 20));
  KVLANE_TRY(check_range("most_links", capacity.most_links, 1, 1 << 20));
  return hello.cache.check();
}

Result<std::shared_ptr<const Plan>> make_plan(const Peer& prefill, const LocalCache& cache) {
  if (!prefill.terms.transport) return prefill.terms.transport.error();
  KVLANE_ASSIGN(Plan plan, Plan::make(prefill.hello->cache, cache));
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
                 .capacity = config.capacity} {}

template <class End>
Result<End*> Peers::add(Time now, const std::string& address, bool beyond_limit) {
  if (!beyond_limit && peers_.size() >= kMaxPeers) {
    return fail(ErrorKind::exhausted, "the agent has reached its limit of {} peers", kMaxPeers);
  }
  End& peer = peers_[++last_id_].emplace<End>();
  peer.id = last_id_;
  peer.address = address;
  peer.heard_at = now;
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
  actions_.emplace_back(Dial{peer->id, address, incarnation});
  Hello hello = own_hello_;
  hello.wanted_incarnation = incarnation;
  send(peer->id, std::move(hello));
  return peer->id;
}

Result<PeerId> Peers::accept(Time now, const std::string& address) {
  KVLANE_ASSIGN(const Peer* peer, add<DecodePeer>(now, address, /*beyond_limit=*/false));
  return peer->id;
}

Peer* Peers::find(PeerId id) {
  if (Peer* peer = prefill(id)) return peer;
  return decode(id);
}

std::vector<PeerId> Peers::ids() const {
  std::vector<PeerId> all;
  all.reserve(peers_.size());
  for (const auto& [id, peer] : peers_) all.push_back(id);
  return all;
}

void Peers::send(PeerId id, Message message) {
  if (peers_.contains(id)) actions_.emplace_back(Send{id, std::move(message)});
}

Result<> Peers::greet(Time now, Peer& peer, Hello hello, bool right_agent) {
  if (peer.hello) return out_of_turn("a second hello");
  if (!hello.speaks_our_version()) {
    return fail(ErrorKind::unsupported,
                "one side speaks wire versions {} to {} and the other {} to {}; upgrade the older",
                hello.oldest_version, hello.version, kOldestWireVersion, kWireVersion);
  }
  if (!right_agent) return another_agent_has_the_port();
  if (const auto checked = check_hello(hello); !checked)
    return fail(ErrorKind::corrupt, "bad hello: {}", checked.error().message);
  peer.heartbeat_at = now + heartbeat_interval(hello);
  peer.hello = std::move(hello);
  set_timer(peer);
  return {};
}

Result<> Peers::on_hello(Time now, PrefillPeer& peer, Hello hello) {
  const bool right = peer.wanted_incarnation == 0 || peer.wanted_incarnation == hello.incarnation;
  KVLANE_TRY(greet(now, peer, std::move(hello), right));
  peer.terms = choose_channel(*peer.hello, own_hello_);
  // A mismatch fails pulls, not the connection, which still has to carry their waivers.
  peer.binding.plan = make_plan(peer, *config_.cache);
  return {};
}

Result<> Peers::on_hello(Time now, DecodePeer& peer, Hello hello) {
  const Incarnation wanted = hello.wanted_incarnation;
  KVLANE_TRY(greet(now, peer, std::move(hello), wanted == 0 || wanted == config_.incarnation));
  peer.terms = choose_channel(own_hello_, *peer.hello);
  peer.address = printable(peer.hello->address);
  send(peer.id, own_hello_);
  return {};
}

void Peers::open_links(Peer& peer, bool sender) {
  peer.links.open(peer.terms.links);
  for (std::int64_t index = 0; index < peer.terms.links; ++index)
    actions_.emplace_back(OpenLink{{peer.id, index}, sender, peer.terms});
}

bool Peers::prepare_links(PrefillPeer& peer) {
  if (!peer.links.opened()) {
    send(peer.id, UsePlan{**peer.binding.plan});
    open_links(peer, /*sender=*/false);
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

// A transport needn't notice that its link is broken. Giving up the connection gets new links.
Result<> Peers::on_heartbeat(Time now, PrefillPeer& peer, const Heartbeat& heartbeat) const {
  if (!peer.links.are_mute(now, heartbeat, config_.peer_timeout)) return {};
  return fail(ErrorKind::peer_lost,
              "the data link delivered nothing for {} ms, though the control connection works; "
              "check that the transport's own ports can be reached",
              config_.peer_timeout.count());
}

Result<> Peers::on_plan(DecodePeer& peer, Plan plan) {
  if (peer.links.opened()) return out_of_turn("a second plan");
  if (const auto checked = plan.check(config_.cache->description); !checked) {
    return fail(ErrorKind::corrupt, "bad plan: {}", checked.error().message);
  }
  if (!peer.terms.transport) return peer.terms.transport.error();
  peer.binding.plan = std::make_shared<const Plan>(std::move(plan));
  open_links(peer, /*sender=*/true);
  return {};
}

Result<> Peers::on_link_address(Peer& peer, LinkAddress message) {
  KVLANE_ASSIGN(const bool wanted, peer.links.connect(message.link));
  if (!wanted) return {};
  ConnectLink connect{
      {peer.id, message.link}, std::move(message.address), {}, std::move(message.placement)};
  if (prefill(peer.id) != nullptr && peer.terms.direct()) connect.source = peer.hello->cache;
  actions_.emplace_back(std::move(connect));
  return {};
}

void Peers::set_timer(const Peer& peer) {
  timers_.set(peer.id, std::min(peer.heard_at + config_.peer_timeout, peer.heartbeat_at));
}

std::vector<PeerId> Peers::tick(Time now) {
  std::vector<PeerId> silent;
  while (const auto id = timers_.pop_due(now)) {
    Peer& peer = *find(*id);
    if (now >= peer.heard_at + config_.peer_timeout) {
      silent.push_back(peer.id);
      continue;
    }
    if (now >= peer.heartbeat_at) {
      const DecodePeer* puller = decode(peer.id);
      send(peer.id, puller != nullptr ? peer.links.report(puller->backlog) : Heartbeat{});
      peer.heartbeat_at = now + heartbeat_interval(*peer.hello);
    }
    set_timer(peer);
  }
  return silent;
}

void Peers::remove(PeerId id, const Error& reason) {
  if (const PrefillPeer* peer = prefill(id))
    dialed_.erase({peer->address, peer->wanted_incarnation});
  timers_.clear(id);
  peers_.erase(id);
  actions_.emplace_back(HangUp{id, reason});
}

}  // namespace kvlane::protocol
