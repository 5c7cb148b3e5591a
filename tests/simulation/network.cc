#include "tests/simulation/network.h"

#include <algorithm>

#include "agent/direct_path.h"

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
  Connection& connection = connections_.emplace_back(Connection{
      {End{&host, dial.peer}, End{listeners_.at(dial.address)}}, schedule_.between(24, 200)});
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
    } else if constexpr (requires { a.peer; }) {
      Connection& connection = *ends_.at({&host, a.peer}).first;
      End& end = *ends_.at({&host, a.peer}).second;
      if constexpr (std::is_same_v<A, protocol::Send>) {
        send(connection, connection.other(end), std::move(a.message));
      } else if constexpr (std::is_same_v<A, protocol::HangUp>) {
        hang_up(connection, end);
      } else if constexpr (std::is_same_v<A, protocol::OpenLink>) {
        connection.mappable = a.direct.map;
        if (strikes(connection, data_.damage)) return fail_link(connection, end);
        happen(schedule_.now() + schedule_.between(0, 2), end, [&end] {
          end.host->step([&](Node& node, Time) { node.link_opened(end.peer, "link"); });
        });
      } else if constexpr (std::is_same_v<A, protocol::ConnectLink>) {
        end.linked = true;
        if (a.source) open_source(connection, a);
        pump(connection);
      } else if (&end == connection.ends.data()) {
        pump_reads(connection);
      } else {
        connection.has_work = true;
        pump(connection);
      }
    }
  };
  std::visit(handle, action);
}

void Network::hang_up(Connection& connection, End& end) {
  end.open = false;
  for (const auto& [id, chunk] : connection.reads) {
    if (&end == connection.ends.data())
      end_read(connection, id, schedule_.now() + schedule_.between(0, 20),
               Error{ErrorKind::peer_lost, "closed"});
  }
  reset(connection, connection.other(end));
  if (schedule_.percent(50)) fail_link(connection, connection.other(end));
}

// It may overtake the control connection's last messages.
void Network::fail_link(Connection& connection, End& end) {
  happen(arrival(connection), end, [&end] {
    end.linked = false;
    end.host->step(
        [&](Node& node, Time) { node.link_failed(end.peer, {ErrorKind::peer_lost, "link"}); });
  });
}

void Network::pump(Connection& connection) {
  End& prefill = connection.ends[1];
  happen(schedule_.now(), prefill, [this, &connection, &prefill] {
    if (!prefill.linked || !connection.ends[0].linked || !connection.has_work ||
        connection.gathering || connection.credits == 0) {
      return;
    }
    const Ms time = schedule_.between(0, strikes(connection, data_.delay) ? kLongestDelay : 1);
    connection.gathering = connection.has_work = prefill.host->gather(
        prefill.peer, connection.chunk_bytes, time, [this, &connection](Bytes chunk) {
          connection.gathering = false;
          --connection.credits;
          if (strikes(connection, data_.repeat)) send_chunk(connection, chunk);
          send_chunk(connection, std::move(chunk));
          pump(connection);
        });
  });
}

void Network::open_source(Connection& connection, const protocol::ConnectLink& link) {
  End& decode = connection.ends[0];
  transport::PeerPool pool{.mapped = connection.mappable};
  for (const auto& [bytes, shared] : regions_of(connection.ends[1].host->cache()))
    pool.regions.push_back(
        {reinterpret_cast<std::uintptr_t>(bytes.data()), bytes.size(), bytes.data()});
  const auto source =
      schedule_.percent(5) ? Error{ErrorKind::denied, "forbidden"} : view_source(pool, link);
  connection.source = source.value_or(protocol::Source());
  happen(schedule_.now() + schedule_.between(0, 2), decode, [&decode, source] {
    decode.host->step([&](Node& node, Time) { node.source_opened(decode.peer, source); });
  });
}

// As a card's do, they go on while prefill is frozen or dead.
void Network::pump_reads(Connection& connection) {
  End& decode = connection.ends[0];
  happen(schedule_.now(), decode, [this, &connection, &decode] {
    while (decode.open && decode.linked && connection.reads.size() < 4) {
      const auto chunk = decode.host->begin_read(decode.peer, connection.chunk_bytes);
      if (!chunk) return;
      connection.reads.emplace(++connection.last_read, *chunk);
      if (connection.silent || connection.link_silent || strikes(connection, data_.lose)) continue;
      const Ms most = strikes(connection, data_.delay) ? kLongestDelay : 0;
      end_read(
          connection, connection.last_read, arrival(connection) + schedule_.between(0, most),
          strikes(connection, data_.damage) ? Error{ErrorKind::peer_lost, "read"} : Result<>());
    }
  });
}

void Network::end_read(Connection& connection, std::int64_t id, Ms time, const Result<>& outcome) {
  Host& host = *connection.ends[0].host;
  const auto end = [this, &connection, &host, id, outcome] {
    const auto read = connection.reads.extract(id);
    if (read.empty()) return;
    host.end_read(connection.source, read.mapped(), outcome);
    pump_reads(connection);
  };
  schedule_.at(time, [&host, end] { host.run(end); });
}

void Network::send_chunk(Connection& connection, Bytes chunk) {
  if (connection.silent || connection.link_silent || strikes(connection, data_.lose)) return;
  if (strikes(connection, data_.damage))
    schedule_.pick(chunk) ^= std::byte{1} << schedule_.between(0, 7);
  if (strikes(connection, data_.damage)) chunk.resize(schedule_.between(0, std::ssize(chunk) - 1));
  const Ms most = strikes(connection, data_.delay)     ? kLongestDelay
                  : strikes(connection, data_.reorder) ? 10
                                                       : 0;
  End& decode = connection.ends[0];
  happen(arrival(connection) + schedule_.between(0, most), decode,
         [this, &connection, &decode, chunk = std::move(chunk)] {
           const Ms time = schedule_.between(0, strikes(connection, data_.delay) ? 30 : 1);
           decode.host->insert(decode.peer, chunk, time);
           ++connection.credits;
           pump(connection);
         });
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
  if (schedule_.percent(30)) {
    connection.link_silent = true;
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
    connection.link_silent = false;
    connection.silent |= connection.mangled;
  }
}

}  // namespace kvlane::simulation
