// All of a node's peers: their connections, hellos, heartbeats and plans.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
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
  std::optional<std::int64_t> home_card{};  // That has the agent's own address, if one has.
  // With more peers than this, each further one is offered only one link.
  std::size_t striped_peers = kMaxPeers;
};

class Peers {
 public:
  Peers(const Config& config, Actions& actions);

  // The peer at that address, which is dialed if there is none.
  Result<PeerId> dial(Time now, const std::string& address, Incarnation incarnation,
                      bool beyond_limit);
  Result<PeerId> accept(Time now, const std::string& address);

  // Null once the peer has been removed, or if it is of the other kind.
  [[nodiscard]] Peer* find(PeerId id);
  [[nodiscard]] PrefillPeer* prefill(PeerId id) { return find_as<PrefillPeer>(id); }
  [[nodiscard]] DecodePeer* decode(PeerId id) { return find_as<DecodePeer>(id); }
  // Null once that connection has been hung up.
  [[nodiscard]] Peer* behind(SocketId socket);
  [[nodiscard]] std::vector<PeerId> ids() const;
  [[nodiscard]] std::size_t size() const { return peers_.size(); }

  // While the peer is away, the message waits for it.
  void send(PeerId id, Message message);
  // Unless they are open. It fails if the two have no transport in common.
  Result<> open_links(Peer& peer);
  // Sends the plan and opens the links, once. False while it isn't known which path pulls can take.
  bool prepare_links(PrefillPeer& peer);
  // Before a Pull: sends its scales if needed. Returns the id of those that prefill then has.
  std::uint64_t share_scales(PrefillPeer& peer, const ScaleSet& scales);
  void warn_of_loss(PrefillPeer& peer, std::string_view loss);
  void warn_of_packing(PrefillPeer& peer, std::string_view why);

  // An error from these means that the peer must be given up.

  // For each message, before it is acted on.
  Result<> heard(Time now, Peer& peer, const Message& message);
  Result<> on_hello(Time now, PrefillPeer& peer, Hello hello);
  // A caller that turns out to be a known peer is gone after this.
  Result<> on_hello(Time now, DecodePeer& peer, Hello hello);
  Result<> on_plan(DecodePeer& peer, Plan plan);
  static Result<> on_scales(DecodePeer& peer, UseScales scales);
  // Its connection has ended. With `refused`, because nothing listens at the address.
  Result<> on_broken(Time now, Peer& peer, const Error& error, bool refused);

  // `state` says why it is down. Connections that took it are then made again, by way of another.
  void set_card(Time now, std::int64_t card, const Result<>& state);
  [[nodiscard]] bool is_down(std::int64_t card) const { return cards_down_.contains(card); }

  // Sends heartbeats and looks for peers that are away. Returns those that must be given up.
  std::vector<std::pair<PeerId, Error>> tick(Time now);
  [[nodiscard]] Time next_deadline() const { return timers_.next(); }

  void remove(PeerId id, std::optional<Error> reason);

 private:
  // Decode's incarnation, and its id for this agent.
  using SessionKey = std::pair<Incarnation, PeerId>;

  template <class End>
  End* find_as(PeerId id) {
    const auto found = peers_.find(id);
    return found == peers_.end() ? nullptr : std::get_if<End>(&found->second);
  }
  template <class End>
  Result<End*> add(Time now, const std::string& address, bool beyond_limit);
  [[nodiscard]] Hello hello_for(const Peer& peer) const;
  void call(const Peer& peer, const std::string& address, Incarnation wanted, Resumption resumption,
            std::optional<std::int64_t> card = {});
  void hang_up(Peer& peer, std::optional<Error> reason);
  Result<> check(const Peer& peer, const Hello& hello, bool right_agent) const;
  void greet(Time now, Peer& peer, Hello hello);
  void send_heartbeat(Time now, Peer& peer);
  Result<> tick(Time now, Peer& peer);
  void set_timer(const Peer& peer);

  // In peers_away.cc.
  // The card to leave by in place of the home card, while that is down.
  [[nodiscard]] std::optional<std::int64_t> detour_to(const PrefillPeer& peer) const;
  void begin_absence(Time now, Peer& peer, const Error& why, Time until);
  Result<> look_for(Time now, Peer& peer);
  Result<> answer_probe(DecodePeer& caller, const Hello& hello);
  Result<> take_back(Time now, DecodePeer& caller, const Hello& hello);
  Result<> resume(Time now, Peer& peer, std::int64_t received);

  const Config& config_;
  Actions& actions_;
  Hello own_hello_;
  PeerId last_id_ = 0;  // Of peers and sockets alike.
  std::map<PeerId, std::variant<PrefillPeer, DecodePeer>> peers_;
  std::unordered_map<SocketId, PeerId> sockets_;
  std::map<std::pair<std::string, Incarnation>, PeerId> dialed_;
  std::map<SessionKey, PeerId> sessions_;
  std::set<std::int64_t> cards_down_;
  Deadlines timers_;
};

}  // namespace kvlane::protocol
