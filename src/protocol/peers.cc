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

// Decode's favourite among those that prefill has too.
Result<std::string> common_transport(const Hello& hello, const Config& config, bool dialed) {
  const auto& decode = dialed ? config.transports : hello.transports;
  const auto found =
      std::ranges::find_first_of(decode, dialed ? hello.transports : config.transports);
  if (found != decode.end()) return *found;
  return fail(
      ErrorKind::mismatch,
      R"(no transport in common: it is {} there and {} here; set the same on both, or "auto")",
      quote(fmt::format("{}", fmt::join(hello.transports, ", "))),
      quote(fmt::format("{}", fmt::join(config.transports, ", "))));
}

Result<std::shared_ptr<const Plan>> make_plan(const Hello& prefill, const Config& config) {
  KVLANE_TRY(common_transport(prefill, config, /*dialed=*/true));
  KVLANE_ASSIGN(Plan plan, Plan::make(prefill.cache, *config.cache));
  return std::make_shared<const Plan>(std::move(plan));
}

}  // namespace

Result<Peer*> Peers::add(Time now, std::string address, bool beyond_limit) {
  if (!beyond_limit && peers_.size() >= kMaxPeers) {
    return fail(ErrorKind::exhausted, "the agent has reached its limit of {} peers", kMaxPeers);
  }
  Peer& peer = peers_[++last_id_];
  peer.id = last_id_;
  peer.address = std::move(address);
  peer.heard_at = now;
  set_timer(peer);
  return &peer;
}

Result<PeerId> Peers::dial(Time now, const std::string& address, Incarnation incarnation,
                           bool beyond_limit) {
  if (const auto found = dialed_.find({address, incarnation}); found != dialed_.end()) {
    return found->second;
  }
  KVLANE_ASSIGN(Peer * peer, add(now, address, beyond_limit));
  peer->dialed = true;
  peer->wanted_incarnation = incarnation;
  dialed_[{address, incarnation}] = peer->id;
  actions_.emplace_back(Dial{peer->id, address, incarnation});
  send_hello(*peer);
  return peer->id;
}

Result<PeerId> Peers::accept(Time now, std::string address) {
  KVLANE_ASSIGN(const Peer* peer, add(now, std::move(address), /*beyond_limit=*/false));
  return peer->id;
}

Peer* Peers::find(PeerId id) {
  const auto found = peers_.find(id);
  return found == peers_.end() ? nullptr : &found->second;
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

void Peers::send_hello(const Peer& peer) {
  send(peer.id, Hello{.incarnation = config_.incarnation,
                      .wanted_incarnation = peer.wanted_incarnation,
                      .address = config_.address,
                      .peer_timeout_ms = config_.peer_timeout.count(),
                      .transports = config_.transports,
                      .locality = config_.locality,
                      .cache = config_.cache->description,
                      .allow_lossy = config_.allow_lossy,
                      .direct = config_.direct});
}

Result<> Peers::on_hello(Time now, Peer& peer, Hello hello) {
  if (peer.hello) return out_of_turn("a second hello");
  if (!hello.speaks_our_version()) {
    return fail(ErrorKind::unsupported,
                "one side speaks wire versions {} to {} and the other {} to {}; upgrade the older",
                hello.oldest_version, hello.version, kOldestWireVersion, kWireVersion);
  }
  const Incarnation wanted = peer.dialed ? peer.wanted_incarnation : hello.wanted_incarnation;
  if (wanted != 0 && wanted != (peer.dialed ? hello.incarnation : config_.incarnation)) {
    return another_agent_has_the_port();
  }
  auto checked = check_range("peer_timeout_ms", hello.peer_timeout_ms, 1, kMaxDuration.count());
  if (checked) checked = check_label("address", hello.address);
  if (checked) checked = hello.cache.check();
  if (!checked) return fail(ErrorKind::corrupt, "bad hello: {}", checked.error().message);

  if (peer.dialed) {
    // A mismatch fails pulls, not the connection, which still has to carry their waivers.
    peer.plan = make_plan(hello, config_);
  } else {
    peer.address = printable(hello.address);
    send_hello(peer);
  }
  peer.direct =
      DirectTerms::of(peer.dialed ? hello.direct : config_.direct,
                      peer.dialed ? config_.direct : hello.direct, is_on_this_host(hello));
  peer.heartbeat_at = now + heartbeat_interval(hello);
  peer.hello = std::move(hello);
  set_timer(peer);
  return {};
}

bool Peers::is_on_this_host(const Hello& hello) const {
  return !config_.locality.empty() && hello.locality == config_.locality;
}

void Peers::open_link(Peer& peer, std::string transport) {
  peer.link = LinkState::opening;
  actions_.emplace_back(OpenLink{peer.id, !peer.dialed, std::move(transport),
                                 is_on_this_host(*peer.hello), peer.direct});
}

bool Peers::prepare_link(Peer& peer) {
  if (peer.link == LinkState::none) {
    send(peer.id, UsePlan{**peer.plan});
    open_link(peer, *common_transport(*peer.hello, config_, peer.dialed));
  }
  return !peer.direct.possible() || peer.source;
}

std::uint64_t Peers::share_scales(Peer& peer, const ScaleSet& scales) {
  const Plan& plan = **peer.plan;
  if (peer.sent_scales != scales.id && plan.narrows(peer.hello->cache)) {
    peer.sent_scales = scales.id;
    send(peer.id, UseScales{scales_of(plan, {config_.cache->description, scales}), scales.id});
  }
  return peer.sent_scales;
}

void Peers::warn_of_loss(Peer& peer, std::string_view loss) {
  if (std::exchange(peer.warned_of_loss, true)) return;
  actions_.emplace_back(Warn{fmt::format(
      "peer {}: {} is lossy; to refuse that, turn allow_lossy off", peer.address, loss)});
}

void Peers::warn_of_packing(Peer& peer, std::string_view why) {
  if (std::exchange(peer.warned_of_packing, true)) return;
  actions_.emplace_back(
      Warn{fmt::format("peer {}: hand-offs are packed, and not direct: {}", peer.address, why)});
}

Result<> Peers::on_scales(Peer& peer, UseScales scales) {
  if (*peer.plan == nullptr) return out_of_turn("a set of scales");
  if (const auto checked = check_plan_scales(**peer.plan, scales.scales); !checked) {
    return fail(ErrorKind::corrupt, "bad scales: {}", checked.error().message);
  }
  peer.wire_scales = std::move(scales);
  return {};
}

// A transport needn't notice that its link is broken. Giving up the connection gets a new one.
Result<> Peers::on_heartbeat(Time now, Peer& peer, const Heartbeat& heartbeat) const {
  if (!peer.dialed || (heartbeat.chunks <= peer.chunks && peer.reads == 0)) {
    peer.owes_since.reset();
  } else if (!peer.owes_since) {
    peer.owes_since = now;
  } else if (now - *peer.owes_since >= config_.peer_timeout) {
    return fail(ErrorKind::peer_lost,
                "the data link delivered nothing for {} ms, though the control connection works; "
                "check that the transport's own ports can be reached",
                config_.peer_timeout.count());
  }
  return {};
}

Result<> Peers::on_plan(Peer& peer, Plan plan) {
  if (peer.link != LinkState::none) return out_of_turn("a second plan");
  if (const auto checked = plan.check(config_.cache->description); !checked) {
    return fail(ErrorKind::corrupt, "bad plan: {}", checked.error().message);
  }
  KVLANE_ASSIGN(std::string transport, common_transport(*peer.hello, config_, peer.dialed));
  peer.plan = std::make_shared<const Plan>(std::move(plan));
  open_link(peer, std::move(transport));
  return {};
}

Result<> Peers::on_link_address(Peer& peer, LinkAddress message) {
  if (peer.link == LinkState::failed) return {};
  if (peer.link != LinkState::opening) return out_of_turn("a link address");
  peer.link = LinkState::connected;
  ConnectLink connect{peer.id, std::move(message.address), {}, std::move(message.placement)};
  if (peer.dialed && peer.direct.possible()) connect.source = peer.hello->cache;
  actions_.emplace_back(std::move(connect));
  return {};
}

void Peers::set_timer(const Peer& peer) {
  timers_.set(peer.id, std::min(peer.heard_at + config_.peer_timeout, peer.heartbeat_at));
}

std::vector<PeerId> Peers::tick(Time now) {
  std::vector<PeerId> silent;
  while (const auto id = timers_.pop_due(now)) {
    Peer& peer = peers_.at(*id);
    if (now >= peer.heard_at + config_.peer_timeout) {
      silent.push_back(peer.id);
      continue;
    }
    if (now >= peer.heartbeat_at) {
      send(peer.id, Heartbeat{peer.dialed ? 0 : peer.chunks + (peer.backlog ? 1 : 0)});
      peer.heartbeat_at = now + heartbeat_interval(*peer.hello);
    }
    set_timer(peer);
  }
  return silent;
}

void Peers::remove(PeerId id, const Error& reason) {
  const Peer& peer = peers_.at(id);
  if (peer.dialed) dialed_.erase({peer.address, peer.wanted_incarnation});
  timers_.clear(id);
  peers_.erase(id);
  actions_.emplace_back(HangUp{id, reason});
}

}  // namespace kvlane::protocol
