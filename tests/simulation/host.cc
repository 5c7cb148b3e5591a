#include "tests/simulation/host.h"

#include <algorithm>
#include <cmath>

namespace kvlane::simulation {

using protocol::Duration;
using protocol::Node;
using protocol::Serial;
using protocol::Time;

Host::Host(Schedule& schedule, const RankShape& shape, std::string address,
           protocol::Incarnation incarnation, Ms lease, bool victim, Outlet outlet)
    : schedule_(schedule),
      memory_(shape),
      address_(std::move(address)),
      incarnation_(incarnation),
      lease_(lease),
      victim_(victim),
      has_gpu_(shape.capacity.gpu),
      outlet_(std::move(outlet)),
      epoch_(Duration(schedule.between(0, 1'000'000'000))),
      node_({memory_.cache(),
             incarnation,
             address_,
             {"simulated"},
             shape.locality,
             Duration(lease),
             Duration(kPeerTimeout),
             true,
             {},
             shape.direct,
             shape.capacity,
             0}) {}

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
    } else if (const auto* resumed = std::get_if<protocol::Resumed>(&action)) {
      ++resumed_.at(static_cast<std::size_t>(resumed->what));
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
  if (end.outcome && !end.route.empty()) ++routes_[end.route];
  request.on_end(end.outcome);
}

std::pair<Serial, std::string> Host::offer(std::uint64_t prompt, std::int64_t tokens,
                                           const OfferOptions& options, OnEnd on_end) {
  const Serial serial = ++last_serial_;
  Request& request = requests_[serial] = {RequestKind::offer, latest_end(), std::move(on_end),
                                          memory_.allocate(prompt, {0, tokens})};
  const auto compute = [this, tokens, ready = options.ready](const Region& region) {
    for (std::int64_t layer = 0; ready && layer < memory_.layers(); ++layer)
      memory_.compute(region, layer, tokens);
  };
  auto spec =
      protocol::make_offer(*memory_.cache(), std::to_string(prompt),
                           memory_.blocks_before(request.region, options.growing ? 0 : tokens),
                           tokens, options, {prompt, serial});
  spec.value().gated = request.gated = has_gpu_;
  if (request.gated) {
    open_gate_soon(serial, compute);
  } else {
    compute(request.region);
  }
  std::string ticket;
  step([&](Node& node, Time now) {
    ticket = node.offer(now, serial, std::move(spec.value())).value();
    request.key = protocol::strong_digest(ticket);
  });
  if (!options.ready) stream(serial, options.growing, std::vector<std::int64_t>(memory_.layers()));
  return {serial, ticket};
}

// Until then, the engine's own kernels still use the blocks.
void Host::open_gate_soon(Serial serial, std::function<void(const Region&)> last_work) {
  const auto open = [this, serial, last_work = std::move(last_work)] {
    if (const auto found = requests_.find(serial); found != requests_.end()) {
      last_work(found->second.region);
      found->second.gated = false;
    }
    step([&](Node& node, Time) { node.open_gate(serial); });
  };
  schedule_.after(schedule_.between(0, 25), [this, open] { run(open); });
}

void Host::stream(Serial serial, bool growing, std::vector<std::int64_t> marked) {
  const auto mark = [this, serial, growing, marked = std::move(marked)]() mutable {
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
      const auto blocks = memory_.blocks_before(region, std::ranges::max(marked));
      require(!growing || node.grow(serial, blocks, marked[layer]), "an offer could not grow");
      require(node.mark_ready(now, serial, layer, marked[layer]).has_value(), "a mark was refused");
    });
    stream(serial, growing, marked);
  };
  schedule_.after(schedule_.between(0, 15), [this, mark] { run(mark); });
}

Serial Host::start(Request request, Result<protocol::PullSpec> spec) {
  const Serial serial = ++last_serial_;
  spec.value().gated = request.gated = has_gpu_ && spec->tokens.size() != 0;
  if (request.gated)
    open_gate_soon(serial, [this](const Region& region) { memory_.spoil(region); });
  requests_[serial] = std::move(request);
  step([&](Node& node, Time now) {
    require(node.pull(now, serial, std::move(spec.value())).has_value(), "a pull was refused");
  });
  return serial;
}

Serial Host::hold(std::uint64_t prompt, std::span<const std::string> sources, bool by_id,
                  Ms timeout, OnEnd on_end) {
  const HoldOptions options{static_cast<double>(timeout) / 1000};
  return start({RequestKind::hold, schedule_.now() + timeout, std::move(on_end)},
               by_id ? protocol::make_hold_by_id(std::to_string(prompt), sources, options)
                     : protocol::make_hold(sources, options));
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
  for (auto& [own, request] : requests_)
    request.cancelled |= own == serial || request.part_of == serial;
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
      request.deadline = std::clamp(latest_end(), request.deadline, request.ends_at);
  }
}

void Host::receive(protocol::SocketId socket, protocol::Incarnation from,
                   protocol::Message message) {
  protocol::ClaimId renewed = 0;
  if (const auto* claim = std::get_if<protocol::Claim>(&message)) {
    claims_[{from, renewed = claim->claim}] = [key = claim->key](const Request& offer) {
      return offer.key == key;
    };
  } else if (const auto* by_id = std::get_if<protocol::ClaimById>(&message)) {
    claims_[{from, renewed = by_id->claim}] = [id = by_id->request_id](const Request& offer) {
      return std::to_string(offer.region.prompt) == id;
    };
  } else if (const auto* again = std::get_if<protocol::Renew>(&message)) {
    renewed = again->claim;
  } else if (const auto* pull = std::get_if<protocol::Pull>(&message)) {
    renewed = pull->claim;
  }
  if (const auto found = claims_.find({from, renewed}); found != claims_.end())
    renew(found->second);
  step([&](Node& node, Time now) { node.receive(now, socket, std::move(message)); });
}

std::optional<protocol::Permit> Host::take_permit(protocol::LinkId link,
                                                  const protocol::Wanted& wanted) {
  std::optional<protocol::Permit> permit;
  step([&](Node& node, Time now) { permit = node.take_permit(now, link, wanted); });
  if (!permit) return permit;
  const auto found = requests_.find(last_permitted_ = permit->request);
  require(found != requests_.end() && !found->second.cancelled,
          "promise 2: a permit was given for a request that was over");
  require(found->second.kind != RequestKind::offer || schedule_.now() < found->second.deadline,
          "promise 3: an offer was read after its lease");
  return permit;
}

void Host::give_back(const protocol::Permit& permit, const Result<>& outcome,
                     const std::string& route) {
  step([&](Node& node, Time now) { node.give_back(now, permit, outcome, route); });
}

void Host::link_ready(protocol::LinkId link) {
  step([&](Node& node, Time) { node.link_ready(link); });
}

void Host::source_opened(protocol::LinkId link, Result<protocol::Source> source) {
  step([&](Node& node, Time now) { node.source_opened(now, link, std::move(source)); });
}

void Host::link_failed(protocol::LinkId link, const Error& error) {
  step([&](Node& node, Time now) { node.link_failed(now, link, error); });
}

void Host::begin_copy(Serial request) {
  const auto found = requests_.find(request);
  require(found != requests_.end(), "promise 2: a copy began for a request that had ended");
  require(!found->second.gated, "promise 1: a copy began before its request's gate had opened");
  ++found->second.copies;
  if (found->second.part_of != 0) begin_copy(found->second.part_of);
}

void Host::end_copy(Serial request) {
  Request& copied = requests_.at(request);
  require(copied.kind == RequestKind::offer || memory_.changed_only(copied.region),
          "promise 1: a copy wrote outside its tokens");
  --copied.copies;
  if (copied.part_of != 0) end_copy(copied.part_of);
}

}  // namespace kvlane::simulation
