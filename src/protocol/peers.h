// All of a node's peers: their hellos, heartbeats and plans, and the opening of their links.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "cache/local_cache.h"
#include "protocol/actions.h"
#include "protocol/deadlines.h"
#include "protocol/peer.h"
#include "protocol/secret.h"

namespace kvlane::protocol {

inline constexpr std::size_t kMaxPeers = 4096;

struct Config {
  std::shared_ptr<const LocalCache> cache;
  Incarnation incarnation = 0;
  std::string address{};
  std::vector<std::string> transports{};  // Best first.
  std::string locality{};
  Duration lease{};
  Duration peer_timeout{};
  bool allow_lossy = true;
  Secret secret{};
  DirectWish direct{};
  Capacity capacity{};
};

class Peers {
 public:
  Peers(const Config& config, Actions& actions);

  // The connection to that agent, which is opened if there is none.
  Result<PeerId> dial(Time now, const std::string& address, Incarnation incarnation,
                      bool beyond_limit);
  Result<PeerId> accept(Time now, const std::string& address);

  // Null once the peer has been removed, or if it is of the other kind.
  [[nodiscard]] Peer* find(PeerId id);
  [[nodiscard]] PrefillPeer* prefill(PeerId id) { return find_as<PrefillPeer>(id); }
  [[nodiscard]] DecodePeer* decode(PeerId id) { return find_as<DecodePeer>(id); }
  [[nodiscard]] std::vector<PeerId> ids() const;
  [[nodiscard]] std::size_t size() const { return peers_.size(); }

  void send(PeerId id, Message message);
  // Sends the plan and opens the links, once. False while it isn't known which path pulls can take.
  bool prepare_links(PrefillPeer& peer);
  // Before a Pull: sends its scales if needed. Returns the id of those that prefill then has.
  std::uint64_t share_scales(PrefillPeer& peer, const ScaleSet& scales);
  void warn_of_loss(PrefillPeer& peer, std::string_view loss);
  void warn_of_packing(PrefillPeer& peer, std::string_view why);

  // An error from these means that the connection must be given up.
  Result<> on_hello(Time now, PrefillPeer& peer, Hello hello);
  Result<> on_hello(Time now, DecodePeer& peer, Hello hello);
  Result<> on_plan(DecodePeer& peer, Plan plan);
  static Result<> on_scales(DecodePeer& peer, UseScales scales);
  Result<> on_heartbeat(Time now, PrefillPeer& peer, const Heartbeat& heartbeat) const;
  Result<> on_link_address(Peer& peer, LinkAddress message);

  // Sends heartbeats, and returns the peers that have been silent for too long.
  std::vector<PeerId> tick(Time now);
  [[nodiscard]] Time next_deadline() const { return timers_.next(); }

  void remove(PeerId id, const Error& reason);

 private:
  template <class End>
  End* find_as(PeerId id) {
    const auto found = peers_.find(id);
    return found == peers_.end() ? nullptr : std::get_if<End>(&found->second);
  }
  template <class End>
  Result<End*> add(Time now, const std::string& address, bool beyond_limit);
  Result<> greet(Time now, Peer& peer, Hello hello, bool right_agent);
  void open_links(Peer& peer, bool sender);
  void set_timer(const Peer& peer);

  const Config& config_;
  Actions& actions_;
  Hello own_hello_;
  PeerId last_id_ = 0;
  std::map<PeerId, std::variant<PrefillPeer, DecodePeer>> peers_;
  std::map<std::pair<std::string, Incarnation>, PeerId> dialed_;
  Deadlines timers_;
};

}  // namespace kvlane::protocol
