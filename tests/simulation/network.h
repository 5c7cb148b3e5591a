// Control connections between simulated hosts, their links, and all that can go wrong on them.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <string>
#include <tuple>

#include "tests/simulation/wire.h"

namespace kvlane::simulation {

class Network {
 public:
  // In a `mild` network, nothing is lost but by the faults that are asked for.
  Network(Schedule& schedule, Ms lease, bool mild);

  // It replaces an earlier host at that address.
  Host& add_host(const RankShape& shape, const std::string& address, bool victim);
  [[nodiscard]] std::deque<Host>& hosts() { return hosts_; }

  // With `noticed`, as when a process is killed, its connections are closed. Otherwise they only
  // fall silent, as when the power fails.
  void crash(Host& host, bool noticed);
  // Nothing passes to or from the host for that long; afterwards it all arrives.
  void partition(const Host& host, Ms time);
  // Resets one of the host's connections, or silences it.
  void break_connection(const Host& host);
  // Likewise one of its links.
  void break_link(const Host& host);
  // Its links on that card fall silent and can't be opened, and it is told so.
  void pull_cable(Host& host, std::int64_t card, Ms time);
  // No new faults from now on.
  void calm_down() { stormy_ = false; }
  // Once no peer is away.
  void drop_mangled_sessions();

 private:
  struct End {
    Host* host = nullptr;
    protocol::SocketId socket = 0;
    bool open = true;
    Ms last_arrival = 0;
  };
  struct Connection {
    [[nodiscard]] End& other(const End& end) { return ends[&end == ends.data() ? 1 : 0]; }

    std::array<End, 2> ends;  // The caller's first.
    std::size_t number = 0;   // Its place in connections_.
    bool silent = false;
    // Its messages were lost or out of order. TCP can't do that, so only safety is asked for.
    bool mangled = false;
  };

  void carry_out(Host& host, protocol::Action& action);
  void dial(Host& host, const protocol::Dial& dial);
  bool strikes(const Connection& connection, std::int64_t rate);
  Ms arrival(const Connection& connection);
  // Has `event` happen at `to`, behind all that was sent there before.
  void post(Connection& connection, End& to, std::function<void()> event);
  void happen(Ms time, End& end, std::function<void()> event);
  void send(Connection& connection, End& to, protocol::Message message);
  void reset(Connection& connection, End& end, bool refused = false);
  std::pair<Wire*, Wire::Role> wire(Host& host, protocol::LinkId link);

  Schedule& schedule_;
  Ms lease_;
  Rates control_{};
  Rates data_{};
  bool encodes_;  // Most runs skip the codec, which would take most of their time.
  bool stormy_ = true;
  std::deque<Host> hosts_;
  std::map<std::string, Host*> listeners_;
  std::map<const Host*, Ms> partitioned_until_;
  std::deque<Connection> connections_;
  std::map<std::pair<const Host*, std::int64_t>, int> pulled_cables_;  // By card.
  // By the number of their peers' first connection, which has the peers' ids; index; and epoch.
  std::map<std::tuple<std::size_t, std::int64_t, std::int64_t>, Wire> wires_;
  std::map<std::pair<const Host*, protocol::SocketId>, std::pair<Connection*, End*>> ends_;
};

}  // namespace kvlane::simulation
