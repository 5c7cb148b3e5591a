// Control connections: the hello, heartbeats, the plan and the link.
#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "cache/local_cache.h"
#include "protocol/actions.h"
#include "protocol/deadlines.h"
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
};

enum class LinkState : std::uint8_t { none, opening, connected, failed };

struct Peer {
  [[nodiscard]] Error blame(const Error& error) const { return error.within("peer " + address); }

  PeerId id = 0;
  bool dialed = false;  // We pull from it; otherwise it pulls from us.
  std::string address{};
  Incarnation wanted_incarnation = 0;  // 0: whichever agent is there.
  std::optional<Hello> hello{};
  // Dialed: made from its hello. Otherwise: the one that it sent. Null until then.
  Result<std::shared_ptr<const Plan>> plan{};
  // Dialed: the scales that it last told of, and the id of those that it was last told.
  SharedScales offered_scales{};
  std::uint64_t sent_scales = 0;
  bool warned_of_loss = false;
  UseScales wire_scales{};  // Otherwise: those that it last sent.
  LinkState link = LinkState::none;
  std::int64_t chunks = 0;           // That have passed this end of the link.
  bool backlog = false;              // There may be chunks for it that wait for the link.
  std::optional<Time> owes_since{};  // Since when it has told of chunks, and none has come.
  Time heard_at{};
  Time heartbeat_at = Time::max();

  // The direct path. All but the terms are of a dialed peer.
  DirectTerms direct{};
  std::optional<Result<Source>> source{};  // Unset until the link has tried to open it.
  bool worth_reading = false;
  bool warned_of_packing = false;
  std::deque<ClaimId> turns{};  // Claims that may have something to read.
  std::int64_t reads = 0;       // That have begun and not ended.
  Time read_at{};               // When the last ended, or the first of these began.
  std::set<Serial> draining{};  // Requests that are over, but had reads.
};

class Peers {
 public:
  Peers(const Config& config, Actions& actions) : config_(config), actions_(actions) {}

  // The connection to that agent, which is opened if there is none.
  Result<PeerId> dial(Time now, const std::string& address, Incarnation incarnation,
                      bool beyond_limit);
  Result<PeerId> accept(Time now, std::string address);

  // Null once the peer has been removed.
  [[nodiscard]] Peer* find(PeerId id);
  [[nodiscard]] std::vector<PeerId> ids() const;
  [[nodiscard]] std::size_t size() const { return peers_.size(); }

  void send(PeerId id, Message message);
  // Sends the plan and opens the link, once. False while it isn't known which path pulls can take.
  bool prepare_link(Peer& peer);
  // Before a Pull: sends its scales if needed. Returns the id of those that prefill then has.
  std::uint64_t share_scales(Peer& peer, const ScaleSet& scales);
  void warn_of_loss(Peer& peer, std::string_view loss);
  void warn_of_packing(Peer& peer, std::string_view why);

  // An error from these means that the connection must be given up.
  Result<> on_hello(Time now, Peer& peer, Hello hello);
  Result<> on_plan(Peer& peer, Plan plan);
  static Result<> on_scales(Peer& peer, UseScales scales);
  Result<> on_heartbeat(Time now, Peer& peer, const Heartbeat& heartbeat) const;
  Result<> on_link_address(Peer& peer, LinkAddress message);

  // Sends heartbeats, and returns the peers that have been silent for too long.
  std::vector<PeerId> tick(Time now);
  [[nodiscard]] Time next_deadline() const { return timers_.next(); }

  void remove(PeerId id, const Error& reason);

 private:
  Result<Peer*> add(Time now, std::string address, bool beyond_limit);
  void send_hello(const Peer& peer);
  [[nodiscard]] bool is_on_this_host(const Hello& hello) const;
  void open_link(Peer& peer, std::string transport);
  void set_timer(const Peer& peer);

  const Config& config_;
  Actions& actions_;
  PeerId last_id_ = 0;
  std::map<PeerId, Peer> peers_;
  std::map<std::pair<std::string, Incarnation>, PeerId> dialed_;
  Deadlines timers_;
};

}  // namespace kvlane::protocol
