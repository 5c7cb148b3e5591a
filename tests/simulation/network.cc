#include "tests/simulation/network.h"

#include <algorithm>
#include <set>

namespace kvlane::simulation {

using protocol::Node;
using protocol::Time;

Network::Network(Schedule& schedule, Ms lease, bool mild)
    : schedule_(schedule), lease_(lease), encodes_(schedule.percent(5)) {
  if (mild) return;
  const auto rate = [&](int most) { return schedule.percent(40) ? schedule.between(1, most) : 0; };
  control_ = {rate(4), rate(2), rate(10), rate(2), 0};
  data_ = {rate(10), rate(50), rate(20), rate(4), rate(4)};
}

Host& Network::add_host(const RankShape& shape, const std::string& address, bool victim) {
  return *(listeners_[address] = &hosts_.emplace_back(
               schedule_, shape, address, hosts_.size() + 1, lease_, victim,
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

void Network::reset(Connection& connection, End& end, bool refused) {
  post(connection, end, [&end, refused] {
    end.host->step([&](Node& node, Time now) {
      node.disconnected(now, end.socket, {ErrorKind::peer_lost, "reset"}, refused);
    });
  });
}

void Network::dial(Host& host, const protocol::Dial& dial) {
  Connection& connection = connections_.emplace_back();
  connection.ends = {End{&host, dial.socket}, End{listeners_.at(dial.address)}};
  connection.number = connections_.size() - 1;
  End& caller = connection.ends[0];
  End& called = connection.ends[1];
  ends_[{&host, dial.socket}] = {&connection, &caller};
  if (called.host->dead()) return reset(connection, caller, /*refused=*/true);
  post(connection, called, [this, &connection, &called, &host] {
    called.host->step([&](Node& node, Time now) {
      const auto socket = node.accept(now, host.address());
      called.open = socket.has_value();
      if (socket) ends_[{called.host, called.socket = *socket}] = {&connection, &called};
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
    to.host->receive(to.socket, connection.other(to).host->incarnation(), std::move(message));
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
    } else if constexpr (std::is_same_v<A, protocol::Send>) {
      const auto [connection, end] = ends_.at({&host, a.socket});
      send(*connection, connection->other(*end), std::move(a.message));
    } else if constexpr (std::is_same_v<A, protocol::HangUp>) {
      const auto [connection, end] = ends_.at({&host, a.socket});
      end->open = false;
      reset(*connection, connection->other(*end));
    } else if constexpr (std::is_same_v<A, protocol::WakeLinks>) {
      const auto [session, end] = ends_.at({&host, a.peer});
      for (auto next = wires_.lower_bound({session->number, 0, 0});
           next != wires_.end() && get<0>(next->first) == session->number; ++next)
        next->second.wake(static_cast<Wire::Role>(end - session->ends.data()));
    } else if constexpr (requires { a.link; }) {
      const auto [found, role] = wire(host, a.link);
      found->carry_out(role, a);
    }
  };
  std::visit(handle, action);
}

std::pair<Wire*, Wire::Role> Network::wire(Host& host, protocol::LinkId link) {
  const Connection& session = *ends_.at({&host, link.peer}).first;
  const auto is_cut = [this, &session](std::int64_t card) {
    return std::ranges::any_of(
        session.ends, [&](const End& end) { return pulled_cables_[{end.host, card}] != 0; });
  };
  const auto added = wires_.try_emplace(
      {session.number, link.index, link.epoch}, schedule_,
      Weather{data_, [this, &session](std::int64_t rate) { return strikes(session, rate); },
              [this, &session] { return arrival(session); }, is_cut},
      *session.ends[0].host, *session.ends[1].host);
  return {&added.first->second, session.ends[0].host == &host ? Wire::decode : Wire::prefill};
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
    if (std::ranges::count(connection.ends, &host, &End::host) != 0 && connection.ends[0].open)
      own.push_back(&connection);
  }
  if (own.empty()) return;
  Connection& connection = *schedule_.pick(own);
  // Each end notices, or doesn't, and what is under way may be lost.
  for (End& end : connection.ends) {
    if (schedule_.percent(40)) continue;
    if (schedule_.percent(50)) end.last_arrival = 0;
    reset(connection, end);
  }
  connection.silent = true;
}

void Network::break_link(const Host& host) {
  std::vector<Wire*> own;
  for (auto& [key, each] : wires_) {
    if (std::ranges::count(connections_[get<0>(key)].ends, &host, &End::host) != 0 &&
        each.is_in_use())
      own.push_back(&each);
  }
  if (!own.empty()) schedule_.pick(own)->sever();
}

void Network::pull_cable(Host& host, std::int64_t card, Ms time) {
  const auto tell = [&host, card](const Result<>& state) {
    host.run([&host, card, state] {
      host.step([&](Node& node, Time now) { node.card_changed(now, card, state); });
    });
  };
  if (pulled_cables_[{&host, card}]++ == 0) tell(Error{ErrorKind::io, "the card is down"});
  schedule_.after(time, [this, &host, card, tell] {
    if (--pulled_cables_[{&host, card}] == 0) tell({});
  });
}

void Network::drop_mangled_sessions() {
  for (auto& [key, wire] : wires_) wire.report_lasting_silence();
  std::set<std::pair<const Host*, const Host*>> mangled;
  for (const Connection& connection : connections_) {
    if (connection.mangled) mangled.emplace(connection.ends[0].host, connection.ends[1].host);
  }
  for (Connection& connection : connections_) {
    if (!mangled.contains({connection.ends[0].host, connection.ends[1].host})) continue;
    for (End& end : connection.ends) {
      happen(schedule_.now(), end, [&end] {
        end.host->step([&](Node& node, Time now) {
          node.disconnected(now, end.socket, {ErrorKind::corrupt, "mangled"});
        });
      });
    }
  }
}

}  // namespace kvlane::simulation
