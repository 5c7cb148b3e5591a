#include "kvlane/agent.h"

#include <array>
#include <utility>

#include "agent/agent_core.h"
#include "core/error.h"
#include "core/random.h"
#include "device/gpu.h"
#include "protocol/requests.h"

namespace kvlane {
namespace {

// A call that starts nothing counts as a failed request too.
template <class Request, class Spec>
Result<Request> start(AgentCore& core, RequestKind kind,
                      Result<Handle> (AgentCore::*submit)(Spec, const After&),
                      const auto& make_spec, const After& after = {}) {
  KVLANE_TRY(core.check_process());
  Result<Spec> spec = make_spec();
  const Result<Handle> handle = spec ? (core.*submit)(std::move(*spec), after) : spec.error();
  if (handle) return handle->as<Request>();
  core.metrics().refused(kind, handle.error().kind);
  return handle.error();
}

Result<std::shared_ptr<AgentCore>> create_core(const std::shared_ptr<const LocalCache>& cache,
                                               const AgentOptions& options) {
  return AgentCore::create(cache, options, [&](const auto& settings) {
    return transport::create(options.transport, settings);
  });
}

}  // namespace

Result<Agent> Agent::create(const Cache& cache, const AgentOptions& options) {
  KVLANE_ASSIGN(auto core, create_core(cache.local_, options));
  return Agent(std::move(core));
}

Result<Agent> Agent::create(Device device, const AgentOptions& options) {
  auto none = std::make_shared<LocalCache>();
  KVLANE_ASSIGN(none->gpu, Gpu::open(device));
  KVLANE_ASSIGN(auto core, create_core(none, options));
  return Agent(std::move(core));
}

Agent::Agent(std::shared_ptr<AgentCore> core) : core_(std::move(core)) {}

Agent::Agent(Agent&& other) noexcept = default;

Agent& Agent::operator=(Agent&& other) noexcept {
  if (this != &other) {
    close();
    core_ = std::move(other.core_);
  }
  return *this;
}

Agent::~Agent() { close(); }

const std::string& Agent::address() const { return core_->address(); }

std::string Agent::introduction() const { return core_->trust().introduce(address()); }

Result<Offer> Agent::offer(std::string_view request_id, const BlockTables& blocks,
                           std::int64_t num_tokens, const OfferOptions& options) {
  const auto make_spec = [&] {
    return protocol::make_offer(core_->cache(), request_id, blocks, num_tokens, options,
                                {secure_random(), secure_random()});
  };
  return start<Offer>(*core_, RequestKind::offer, &AgentCore::offer, make_spec, options.after);
}

Result<Hold> Agent::hold(std::span<const std::string> tickets, const HoldOptions& options) {
  const auto make_spec = [&] {
    return protocol::make_hold(tickets, options, core_->trust().secret());
  };
  return start<Hold>(*core_, RequestKind::hold, &AgentCore::pull, make_spec);
}

Result<Pull> Agent::pull(std::span<const std::string> tickets, const BlockTables& blocks,
                         std::int64_t num_tokens, const PullOptions& options) {
  const auto make_spec = [&] {
    return protocol::make_pull(core_->cache(), tickets, blocks, num_tokens, options,
                               core_->trust().secret());
  };
  return start<Pull>(*core_, RequestKind::pull, &AgentCore::pull, make_spec, options.after);
}

Result<Pull> Agent::release(std::span<const std::string> tickets) { return pull(tickets, {}, 0); }

Result<Hold> Agent::hold_by_id(std::string_view request_id, std::span<const std::string> peers,
                               const HoldOptions& options) {
  const auto make_spec = [&]() -> Result<protocol::PullSpec> {
    KVLANE_ASSIGN(const auto addresses, core_->trust().find_peers(peers));
    return protocol::make_hold_by_id(request_id, addresses, options);
  };
  return start<Hold>(*core_, RequestKind::hold, &AgentCore::pull, make_spec);
}

Result<Pull> Agent::pull_by_id(std::string_view request_id, std::span<const std::string> peers,
                               const BlockTables& blocks, std::int64_t num_tokens,
                               const PullOptions& options) {
  const auto make_spec = [&]() -> Result<protocol::PullSpec> {
    KVLANE_ASSIGN(const auto addresses, core_->trust().find_peers(peers));
    return protocol::make_pull_by_id(core_->cache(), request_id, addresses, blocks, num_tokens,
                                     options);
  };
  return start<Pull>(*core_, RequestKind::pull, &AgentCore::pull, make_spec, options.after);
}

Result<> Agent::check_process() const { return core_->check_process(); }

std::vector<Handle> Agent::poll() { return core_->poll(); }

AgentStats Agent::stats() const { return core_->stats(); }

std::string Agent::metrics() const {
  if (!check_process()) return "";
  core_->metrics().set(stats());
  return Metrics::render(std::array<const Metrics*, 1>{&core_->metrics()}, /*with_ranks=*/false);
}

std::string Agent::metrics_of(std::span<const Agent> ranks) {
  std::vector<const Metrics*> all;
  for (const Agent& agent : ranks) {
    if (!agent.check_process()) return "";
    agent.core_->metrics().set(agent.stats());
    all.push_back(&agent.core_->metrics());
  }
  return Metrics::render(all, /*with_ranks=*/true);
}

void Agent::close() {
  if (core_) core_->close();
}

}  // namespace kvlane
