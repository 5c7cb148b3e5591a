// Control connections between simulated hosts, their links, and all that can go wrong on them.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <string>

#include "tests/simulation/wire.h"

namespace kvlane::simulation {

class Network {
 public:
  explicit Network(Schedule& schedule);

  // It replaces an earlier host at that address.
  Host& add_host(const RankShape& shape, const std::string& address, bool victim);
  [[nodiscard]] std::deque<Host>& hosts() { return hosts_; }

  // With `noticed`, as when a process is killed, its connections are closed. Otherwise they only
  // fall silent, as when the power fails.
  void crash(Host& host, bool noticed);
  // Nothing passes to or from the host for that long; afterwards it all arrives.
  void partition(const Host& host, Ms time);
  // Resets one of the host's connections, or silences it, or silences only one of its links.
  void break_connection(const Host& host);
  // No new faults from now on.
  void heal();

 private:
  struct End {
    Host* host = nullptr;
    protocol::PeerId peer = 0;
    bool open = true;
    Ms last_arrival = 0;
  };
  struct Connection {
    [[nodiscard]] End& other(const End& end) { return ends[&end == ends.data() ? 1 : 0]; }

    std::array<End, 2> ends;  // Decode's, then prefill's.
    bool silent = false;
    // Its messages were lost or out of order. TCP can't do that without failing in the end.
    bool mangled = false;
    std::deque<Wire> wires{};
  };

  void carry_out(Host& host, protocol::Action& action);
  void dial(Host& host, const protocol::Dial& dial);
  bool strikes(const Connection& connection, std::int64_t rate);
  Ms arrival(const Connection& connection);
  // Has `event` happen at `to`, behind all that was sent there before.
  void post(Connection& connection, End& to, std::function<void()> event);
  void happen(Ms time, End& end, std::function<void()> event);
  void send(Connection& connection, End& to, protocol::Message message);
  void reset(Connection& connection, End& end);
  Wire& wire(Connection& connection, std::int64_t index);

  Schedule& schedule_;
  Rates control_;
  Rates data_;
  bool encodes_;  // Most runs skip the codec, which would take most of their time.
  bool stormy_ = true;
  std::deque<Host> hosts_;
  std::map<std::string, Host*> listeners_;
  std::map<const Host*, Ms> partitioned_until_;
  std::deque<Connection> connections_;
  std::map<std::pair<const Host*, protocol::PeerId>, std::pair<Connection*, End*>> ends_;
};

}  // namespace kvlane::simulation
