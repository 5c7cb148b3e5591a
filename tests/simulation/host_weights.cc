// The half of Host that plays a trainer's rank, and a server's reader.
#include <algorithm>

#include "tests/simulation/host.h"
#include "tests/simulation/weights.h"

namespace kvlane::simulation {

std::pair<protocol::Serial, std::string> Host::offer_weights(std::uint64_t version,
                                                             std::optional<std::int64_t> readers,
                                                             Ms timeout, OnEnd on_end) {
  const protocol::Serial serial = ++last_serial_;
  const Ms ends_at = schedule_.now() + timeout;
  Request& request = requests_[serial] = {RequestKind::offer,
                                          readers ? std::min(ends_at, latest_end()) : ends_at,
                                          std::move(on_end),
                                          {version}};
  request.ends_at = ends_at;
  auto spec = protocol::make_weights_offer(
      std::to_string(version), std::make_shared<SimulatedHolder>(version), 8,
      {readers, static_cast<double>(timeout) / 1000}, {version, serial});
  std::string ticket;
  step([&](protocol::Node& node, protocol::Time now) {
    ticket = node.offer(now, serial, std::move(spec.value())).value();
    request.key = protocol::strong_digest(ticket);
  });
  return {serial, ticket};
}

protocol::Serial Host::pull_weights(std::uint64_t version, std::span<const std::string> tickets,
                                    protocol::Reader reader, Ms timeout, OnEnd on_end) {
  const auto spec = protocol::make_weights_pull(std::to_string(version), tickets, reader,
                                                static_cast<double>(timeout) / 1000);
  const auto reading = std::make_shared<Reading>(
      Reading{last_serial_ + 1, version, spec.value().tickets, schedule_.between(1, 3)});
  const auto check = [reading, on_end = std::move(on_end)](const Result<>& outcome) {
    require(reading->fetches == 0, "promise 2: a pull of weights ended before its fetches");
    require(!outcome || reading->rounds == 0, "promise 1: a pull of weights succeeded early");
    on_end(outcome);
  };
  start({RequestKind::pull, schedule_.now() + timeout, check, {version}}, spec);
  go_on_soon(reading);
  return reading->pull;
}

void Host::go_on_soon(const std::shared_ptr<Reading>& reading) {
  schedule_.after(schedule_.between(0, 5), [this, reading] { run([=, this] { go_on(reading); }); });
}

void Host::go_on(const std::shared_ptr<Reading>& reading) {
  const auto pull = requests_.find(reading->pull);
  if (pull == requests_.end() || (reading->outcome && reading->fetches != 0)) return;
  if (!reading->outcome || reading->rounds == 0) {
    return step([&](protocol::Node& node, protocol::Time) {
      if (reading->outcome) return node.conclude(reading->pull);
      node.abort(reading->pull, reading->outcome.error());
    });
  }
  --reading->rounds;
  const Ms deadline = pull->second.deadline;
  for (const protocol::Ticket& ticket : reading->tickets) {
    const protocol::Serial serial = ++last_serial_;
    const Question question{static_cast<std::int64_t>(serial), schedule_.between(1, 60)};
    const auto parcel =
        std::make_shared<const SimulatedParcel>(Direction::scatter, reading->version, question);
    const auto on_end = [this, reading, parcel](const Result<>& outcome) {
      require(!outcome || parcel->is_right(), "promise 1: a fetch succeeded with wrong values");
      --reading->fetches;
      if (reading->outcome) reading->outcome = outcome;
      go_on_soon(reading);
    };
    step([&](protocol::Node& node, protocol::Time now) {
      // The pull may be over, and wait only for a copy.
      if (!node.pull(now, serial, make_fetch(ticket, {reading->pull, question, parcel}))) return;
      ++reading->fetches;
      requests_[serial] = {.kind = RequestKind::pull,
                           .deadline = deadline,
                           .on_end = on_end,
                           .part_of = reading->pull};
    });
  }
}

}  // namespace kvlane::simulation
