#include "protocol/peers.h"

#include <algorithm>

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

Result<std::shared_ptr<const Plan>> make_plan(const Hello& prefill, const Config& config) {
  if (prefill.transport != config.transport) {
    return fail(ErrorKind::mismatch, "transport is {} there and {} here; choose the same on both",
                quote(prefill.transport), quote(config.transport));
  }
  KVLANE_ASSIGN(Plan plan, Plan::make(prefill.cache, *config.cache));
  return std::make_shared<const Plan>(std::move(plan));
}

}  // namespace

Result<Peer*> Peers::add(Time now, std::string address) {
  if (peers_.size() >= kMaxPeers) {
    return fail(ErrorKind::exhausted, "the agent has reached its limit of {} peers", kMaxPeers);
  }
  Peer& peer = peers_[++last_id_];
  peer.id = last_id_;
  peer.address = std::move(address);
  peer.heard_at = now;
  set_timer(peer);
  return &peer;
}

Result<PeerId> Peers::dial(Time now, const std::string& address, Incarnation incarnation) {
  if (const auto found = dialed_.find({address, incarnation}); found != dialed_.end()) {
    return found->second;
  }
  KVLANE_ASSIGN(Peer * peer, add(now, address));
  peer->dialed = true;
  peer->wanted_incarnation = incarnation;
  dialed_[{address, incarnation}] = peer->id;
  actions_.emplace_back(Dial{peer->id, address, incarnation});
  send_hello(*peer);
  return peer->id;
}

Result<PeerId> Peers::accept(Time now, std::string address) {
  KVLANE_ASSIGN(const Peer* peer, add(now, std::move(address)));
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
                      .transport = config_.transport,
                      .locality = config_.locality,
                      .cache = config_.cache->description,
                      .allow_lossy = config_.allow_lossy});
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
  peer.heartbeat_at = now + heartbeat_interval(hello);
  peer.hello = std::move(hello);
  set_timer(peer);
  return {};
}

std::uint64_t Peers::prepare_to_pull(Peer& peer, const ScaleSet& scales) {
  const Plan& plan = **peer.plan;
  if (peer.link == LinkState::none) {
    peer.link = LinkState::opening;
    send(peer.id, UsePlan{plan});
    actions_.emplace_back(OpenLink{peer.id, false, peer.hello->locality});
  }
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
  if (!peer.dialed || heartbeat.chunks <= peer.chunks) {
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
  peer.plan = std::make_shared<const Plan>(std::move(plan));
  peer.link = LinkState::opening;
  actions_.emplace_back(OpenLink{peer.id, true, peer.hello->locality});
  return {};
}

Result<> Peers::on_link_address(Peer& peer, std::string address) {
  if (peer.link == LinkState::failed) return {};
  if (peer.link != LinkState::opening) return out_of_turn("a link address");
  peer.link = LinkState::connected;
  actions_.emplace_back(ConnectLink{peer.id, std::move(address)});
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
