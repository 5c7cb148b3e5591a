#include "tests/simulation/host.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "agent/chunk.h"
#include "agent/direct_path.h"

namespace kvlane::simulation {

using protocol::Duration;
using protocol::Node;
using protocol::PeerId;
using protocol::Serial;
using protocol::Time;

Host::Host(Schedule& schedule, const RankShape& shape, std::string address,
           protocol::Incarnation incarnation, bool victim, Outlet outlet)
    : schedule_(schedule),
      memory_(shape),
      address_(std::move(address)),
      victim_(victim),
      outlet_(std::move(outlet)),
      epoch_(Duration(schedule.between(0, 1'000'000'000))),
      node_({memory_.cache(),
             incarnation,
             address_,
             {"simulated"},
             "here",
             Duration(kLease),
             Duration(kPeerTimeout),
             true,
             {},
             shape.direct}) {}

Time Host::now() const { return epoch_ + Duration(schedule_.now()); }

void Host::run(std::function<void()> event) {
  deferred_.push_back(std::move(event));
  while (!dead_ && schedule_.now() >= frozen_until_ && !deferred_.empty()) {
    const auto next = std::move(deferred_.front());
    deferred_.pop_front();
    next();
  }
}

void Host::freeze(Ms time) {
  frozen_until_ = std::max(frozen_until_, schedule_.now() + time);
  schedule_.at(frozen_until_, [this] { run([] {}); });
}

void Host::step(const std::function<void(Node&, Time)>& event) {
  event(node_, now());
  for (protocol::Action& action : node_.take_actions()) {
    if (const auto* ended = std::get_if<protocol::End>(&action)) {
      end(*ended);
    } else if (const auto* arrived = std::get_if<protocol::Arrived>(&action)) {
      for (const std::int64_t layer : arrived->layers) {
        require(memory_.holds(requests_.at(arrived->request).region, layer),
                "promise 1: a layer was announced with wrong values");
      }
    } else {
      outlet_(*this, action);
    }
  }
  check_requests();
  set_timer();
}

// The timer is set in time, and set_timer sees that it leaves nothing due. So all ends in time.
void Host::check_requests() const {
  require(node_.requests() == requests_.size(), "promise 6: the node keeps an ended request");
  for (const auto& [serial, request] : requests_) {
    if (request.copies != 0) continue;
    require(!request.cancelled, "promise 3: a cancelled request has not ended");
    require(node_.next_deadline() <= epoch_ + Duration(request.deadline),
            "promise 3: a request would outlive its deadline");
  }
  require(!closed_ || (node_.peers() == 0 && node_.next_deadline() == Time::max()),
          "promise 6: a closed node still has work");
}

void Host::set_timer() {
  if (node_.next_deadline() >= timer_at_) return;
  timer_at_ = node_.next_deadline();
  const Ms late = victim_ && schedule_.percent(20) ? schedule_.between(0, 20) : 0;
  const Ms due = std::chrono::ceil<Duration>(timer_at_ - epoch_).count();
  schedule_.at(std::max(due, schedule_.now()) + late, [this, set_for = timer_at_] {
    run([this, set_for] {
      if (set_for != timer_at_) return;
      timer_at_ = Time::max();
      step([](Node& node, Time now) {
        node.tick(now);
        require(node.next_deadline() > now, "promise 3: a tick left something due");
      });
    });
  });
}

void Host::end(const protocol::End& end) {
  const auto entry = requests_.extract(end.request);
  require(!entry.empty(), "promise 3: a request ended twice");
  const Request& request = entry.mapped();
  schedule_.trace([&] {
    return fmt::format("{}: {} {} of prompt {}: {}", address_, name(request.kind), end.request,
                       request.region.prompt, end.outcome ? "ok" : end.outcome.error().message);
  });
  require(request.copies == 0, "promise 2: a request ended while its blocks were being copied");
  require(end.outcome || !end.outcome.error().message.empty(), "promise 1: a failure has no cause");
  if (request.kind == RequestKind::pull && end.outcome) {
    for (std::int64_t layer = 0; layer < memory_.layers(); ++layer)
      require(memory_.holds(request.region, layer),
              "promise 1: a pull succeeded with wrong values");
  }
  if (request.kind != RequestKind::hold) memory_.free(request.region);
  if (end.outcome && end.route == "direct") ++direct_pulls_;
  request.on_end(end.outcome);
}

std::pair<Serial, std::string> Host::offer(std::uint64_t prompt, std::int64_t tokens,
                                           const OfferOptions& options, OnEnd on_end) {
  const Serial serial = ++last_serial_;
  Request& request = requests_[serial] = {RequestKind::offer, schedule_.now() + kLease,
                                          std::move(on_end), memory_.allocate(prompt, {0, tokens})};
  for (std::int64_t layer = 0; options.ready && layer < memory_.layers(); ++layer)
    memory_.compute(request.region, layer, tokens);
  auto spec = protocol::make_offer(*memory_.cache(), std::to_string(prompt), request.region.blocks,
                                   tokens, options, {prompt, serial});
  std::string ticket;
  step([&](Node& node, Time now) {
    ticket = node.offer(now, serial, std::move(spec.value())).value();
    request.key = protocol::strong_digest(ticket);
  });
  if (!options.ready) stream(serial, std::vector<std::int64_t>(memory_.layers()));
  return {serial, ticket};
}

void Host::stream(Serial serial, std::vector<std::int64_t> marked) {
  const auto mark = [this, serial, marked = std::move(marked)]() mutable {
    const auto found = requests_.find(serial);
    if (found == requests_.end()) return;
    const Region& region = found->second.region;
    std::vector<std::int64_t> open;
    for (std::int64_t layer = 0; layer < std::ssize(marked); ++layer) {
      if (marked[layer] < region.tokens.end) open.push_back(layer);
    }
    if (open.empty()) return;
    const std::int64_t layer = schedule_.pick(open);
    marked[layer] = schedule_.between(marked[layer] + 1, region.tokens.end);
    memory_.compute(region, layer, marked[layer]);
    renew([&](const Request& request) { return &request == &found->second; });
    step([&](Node& node, Time now) {
      require(node.mark_ready(now, serial, layer, marked[layer]).has_value(), "a mark was refused");
    });
    stream(serial, marked);
  };
  schedule_.after(schedule_.between(0, 15), [this, mark] { run(mark); });
}

Serial Host::start(Request request, Result<protocol::PullSpec> spec) {
  const Serial serial = ++last_serial_;
  requests_[serial] = std::move(request);
  step([&](Node& node, Time now) {
    require(node.pull(now, serial, std::move(spec.value())).has_value(), "a pull was refused");
  });
  return serial;
}

Serial Host::hold(std::span<const std::string> tickets, Ms timeout, OnEnd on_end) {
  return start({RequestKind::hold, schedule_.now() + timeout, std::move(on_end)},
               protocol::make_hold(tickets, {static_cast<double>(timeout) / 1000}));
}

Serial Host::pull(std::uint64_t prompt, std::span<const std::string> sources, bool by_id,
                  std::int64_t tokens, const PullOptions& options, OnEnd on_end) {
  const Region region = memory_.allocate(prompt, {options.skip_tokens, tokens});
  const LocalCache& cache = *memory_.cache();
  return start({RequestKind::pull, schedule_.now() + std::llround(options.timeout_seconds * 1000),
                std::move(on_end), region},
               by_id ? protocol::make_pull_by_id(cache, std::to_string(prompt), sources,
                                                 region.blocks, tokens, options)
                     : protocol::make_pull(cache, sources, region.blocks, tokens, options));
}

void Host::cancel(Serial serial) {
  if (const auto found = requests_.find(serial); found != requests_.end())
    found->second.cancelled = true;
  step([&](Node& node, Time) { node.cancel(serial); });
}

void Host::close() {
  for (auto& [serial, request] : requests_) request.cancelled = true;
  closed_ = true;
  step([](Node& node, Time) { node.close(); });
}

// A lease that has lapsed stays so.
void Host::renew(const std::function<bool(const Request&)>& is_meant) {
  for (auto& [serial, request] : requests_) {
    if (request.kind == RequestKind::offer && schedule_.now() < request.deadline &&
        is_meant(request))
      request.deadline = schedule_.now() + kLease;
  }
}

void Host::receive(PeerId peer, protocol::Message message) {
  protocol::ClaimId renewed = 0;
  if (const auto* claim = std::get_if<protocol::Claim>(&message)) {
    claims_[{peer, renewed = claim->claim}] = [key = claim->key](const Request& offer) {
      return offer.key == key;
    };
  } else if (const auto* by_id = std::get_if<protocol::ClaimById>(&message)) {
    claims_[{peer, renewed = by_id->claim}] = [id = by_id->request_id](const Request& offer) {
      return std::to_string(offer.region.prompt) == id;
    };
  } else if (const auto* again = std::get_if<protocol::Renew>(&message)) {
    renewed = again->claim;
  } else if (const auto* pull = std::get_if<protocol::Pull>(&message)) {
    renewed = pull->claim;
  }
  if (const auto found = claims_.find({peer, renewed}); found != claims_.end())
    renew(found->second);
  step([&](Node& node, Time now) { node.receive(now, peer, std::move(message)); });
}

Host::Request& Host::begin_copy(const protocol::Chunk& chunk) {
  const auto found = requests_.find(chunk.request);
  require(found != requests_.end() && !found->second.cancelled,
          "promise 2: a copy began for a request that was over");
  ++found->second.copies;
  return found->second;
}

bool Host::gather(PeerId peer, std::int64_t max_bytes, Ms time, std::function<void(Bytes)> send) {
  std::optional<protocol::Chunk> chunk;
  step([&](Node& node, Time now) {
    chunk = node.begin_gather(now, peer, max_bytes);
    require(!chunk || schedule_.now() < begin_copy(*chunk).deadline,
            "promise 3: an offer was read after its lease");
  });
  if (!chunk) return false;
  const auto finish = [this, chunk = *chunk, send = std::move(send)] {
    Bytes bytes(sizeof(ChunkHeader) + chunk.range.bytes);
    pack(*memory_.cache(), chunk, bytes, Stores::cached);
    --requests_.at(chunk.request).copies;
    step([&](Node& node, Time) { node.end_gather(chunk); });
    send(std::move(bytes));
  };
  schedule_.after(time, [this, finish] { run(finish); });
  return true;
}

void Host::insert(PeerId peer, Bytes chunk, Ms time) {
  const auto header = ChunkHeader::read(chunk);
  std::optional<protocol::Chunk> permit;
  step([&](Node& node, Time) {
    if (!header) return node.link_failed(peer, header.error());
    permit = node.begin_insert(peer, header->range);
    if (permit) begin_copy(*permit);
  });
  if (!permit) return;
  const auto finish = [this, permit = *permit, header = *header, chunk = std::move(chunk)] {
    Request& request = requests_.at(permit.request);
    const bool intact = unpack(*memory_.cache(), permit, header, chunk);
    require(memory_.changed_only(request.region), "promise 1: a pull wrote outside its tokens");
    --request.copies;
    step([&](Node& node, Time) { node.end_insert(permit, intact, "simulated"); });
  };
  schedule_.after(time, [this, finish] { run(finish); });
}

std::optional<protocol::Chunk> Host::begin_read(PeerId peer, std::int64_t max_bytes) {
  std::optional<protocol::Chunk> chunk;
  step([&](Node& node, Time now) {
    chunk = node.begin_read(now, peer, max_bytes);
    if (chunk) begin_copy(*chunk);
  });
  return chunk;
}

void Host::end_read(const protocol::Source& source, const protocol::Chunk& chunk,
                    const Result<>& outcome) {
  Request& request = requests_.at(chunk.request);
  for (const auto& [here, there, bytes] : kvlane::begin_read(source, *memory_.cache(), chunk))
    std::memcpy(here, std::bit_cast<std::byte*>(there), outcome ? bytes : bytes / 2);
  require(memory_.changed_only(request.region), "promise 1: a read wrote outside its tokens");
  --request.copies;
  step([&](Node& node, Time now) { node.end_read(now, chunk, outcome, "direct"); });
}

}  // namespace kvlane::simulation
