#include "tests/simulation/network.h"

#include <algorithm>

namespace kvlane::simulation {

using protocol::Node;
using protocol::Time;

Network::Network(Schedule& schedule) : schedule_(schedule), encodes_(schedule.percent(5)) {
  const auto rate = [&](int most) { return schedule.percent(40) ? schedule.between(1, most) : 0; };
  control_ = {rate(4), rate(2), rate(10), rate(2), 0};
  data_ = {rate(10), rate(50), rate(20), rate(4), rate(4)};
}

Host& Network::add_host(const RankShape& shape, const std::string& address, bool victim) {
  return *(listeners_[address] = &hosts_.emplace_back(
               schedule_, shape, address, hosts_.size() + 1, victim,
               [this](Host& host, protocol::Action& action) { carry_out(host, action); }));
}

bool Network::strikes(const Connection& connection, std::int64_t rate) {
  const auto& [decode, prefill] = connection.ends;
  return stormy_ && rate != 0 && (decode.host->victim() || prefill.host->victim()) &&
         schedule_.percent(rate);
}

Ms Network::arrival(const Connection& connection) {
  return std::max({schedule_.now(), partitioned_until_[connection.ends[0].host],
                   partitioned_until_[connection.ends[1].host]}) +
         schedule_.between(0, 2);
}

void Network::happen(Ms time, End& end, std::function<void()> event) {
  schedule_.at(time, [&end, event = std::move(event)]() mutable {
    end.host->run([&end, event = std::move(event)] {
      if (end.open) event();
    });
  });
}

void Network::post(Connection& connection, End& to, std::function<void()> event) {
  if (connection.silent) return;
  const Ms delay = strikes(connection, control_.delay) ? schedule_.between(0, kLongestDelay) : 0;
  to.last_arrival = std::max(to.last_arrival, arrival(connection) + delay);
  happen(to.last_arrival, to, std::move(event));
}

void Network::reset(Connection& connection, End& end) {
  post(connection, end, [&end] {
    end.host->step([&](Node& node, Time) { node.lose(end.peer, {ErrorKind::peer_lost, "reset"}); });
  });
}

void Network::dial(Host& host, const protocol::Dial& dial) {
  Connection& connection = connections_.emplace_back();
  connection.ends = {End{&host, dial.peer}, End{listeners_.at(dial.address)}};
  End& decode = connection.ends[0];
  End& prefill = connection.ends[1];
  ends_[{&host, dial.peer}] = {&connection, &decode};
  if (prefill.host->dead()) return reset(connection, decode);
  post(connection, prefill, [this, &connection, &prefill] {
    prefill.host->step([&](Node& node, Time now) {
      const auto peer = node.accept(now, "caller");
      prefill.open = peer.has_value();
      if (peer) ends_[{prefill.host, prefill.peer = *peer}] = {&connection, &prefill};
    });
  });
}

void Network::send(Connection& connection, End& to, protocol::Message message) {
  if (encodes_) message = protocol::decode(protocol::encode(message)).value();
  auto deliver = [this, &connection, &to, message = std::move(message)]() mutable {
    schedule_.trace([&] {
      return fmt::format("{} to {}: {}", connection.other(to).host->address(), to.host->address(),
                         protocol::encode(message));
    });
    to.host->receive(to.peer, std::move(message));
  };
  const bool reordered = strikes(connection, control_.reorder);
  const bool lost = strikes(connection, control_.lose);
  const bool repeated = strikes(connection, control_.repeat);
  connection.mangled |= reordered || lost || repeated;
  if (reordered || repeated) happen(arrival(connection) + schedule_.between(0, 30), to, deliver);
  if (!reordered && !lost) post(connection, to, std::move(deliver));
}

void Network::carry_out(Host& host, protocol::Action& action) {
  const auto handle = [&]<class A>(A& a) {
    if constexpr (std::is_same_v<A, protocol::Dial>) {
      dial(host, a);
    } else if constexpr (requires { a.link; }) {
      const auto [connection, end] = ends_.at({&host, a.link.peer});
      const auto role = static_cast<Wire::Role>(end - connection->ends.data());
      if constexpr (std::is_same_v<A, protocol::OpenLink>) {
        wire(*connection, a.link.index).open(role, a);
      } else {
        wire(*connection, a.link.index).connect(role, a);
      }
    } else if constexpr (requires { a.peer; }) {
      const auto [connection, end] = ends_.at({&host, a.peer});
      const auto role = static_cast<Wire::Role>(end - connection->ends.data());
      if constexpr (std::is_same_v<A, protocol::Send>) {
        send(*connection, connection->other(*end), std::move(a.message));
      } else if constexpr (std::is_same_v<A, protocol::HangUp>) {
        end->open = false;
        reset(*connection, connection->other(*end));
        for (Wire& each : connection->wires) each.hang_up(role);
      } else {
        for (Wire& each : connection->wires) each.wake(role);
      }
    }
  };
  std::visit(handle, action);
}

Wire& Network::wire(Connection& connection, std::int64_t index) {
  if (index == std::ssize(connection.wires)) {
    connection.wires.emplace_back(
        schedule_,
        Weather{data_, [this, &connection](std::int64_t rate) { return strikes(connection, rate); },
                [this, &connection] { return arrival(connection); },
                [&connection] { return connection.silent; }},
        *connection.ends[0].host, *connection.ends[1].host);
  }
  return connection.wires.at(index);
}

void Network::crash(Host& host, bool noticed) {
  host.die();
  for (Connection& connection : connections_) {
    for (End& end : connection.ends) {
      if (end.host == &host && noticed) reset(connection, connection.other(end));
    }
  }
}

void Network::partition(const Host& host, Ms time) {
  partitioned_until_[&host] = std::max(partitioned_until_[&host], schedule_.now() + time);
}

void Network::break_connection(const Host& host) {
  std::vector<Connection*> own;
  for (Connection& connection : connections_) {
    if (std::ranges::count(connection.ends, &host, &End::host) != 0) own.push_back(&connection);
  }
  if (own.empty()) return;
  Connection& connection = *schedule_.pick(own);
  if (!connection.wires.empty() && schedule_.percent(30)) {
    schedule_.pick(connection.wires).mute = true;
    return;
  }
  // Each end notices, or doesn't.
  for (End& end : connection.ends) {
    if (schedule_.percent(60)) reset(connection, end);
  }
  connection.silent = true;
}

void Network::heal() {
  stormy_ = false;
  for (Connection& connection : connections_) {
    for (Wire& each : connection.wires) each.mute = false;
    connection.silent |= connection.mangled;
  }
}

}  // namespace kvlane::simulation
