#include "kvlane/agent.h"

#include <array>
#include <utility>

#include "agent/engine.h"
#include "core/error.h"
#include "core/random.h"
#include "protocol/requests.h"

namespace kvlane {
namespace {

// A call that starts nothing counts as a failed request too.
template <class Request, class Spec>
Result<Request> start(Engine& engine, RequestKind kind,
                      Result<Handle> (Engine::*submit)(Spec, const After&), const auto& make_spec,
                      const After& after = {}) {
  KVLANE_TRY(engine.check_process());
  Result<Spec> spec = make_spec();
  const Result<Handle> handle = spec ? (engine.*submit)(std::move(*spec), after) : spec.error();
  if (handle) return handle->as<Request>();
  engine.metrics().refused(kind, handle.error().kind);
  return handle.error();
}

}  // namespace

Result<Agent> Agent::create(const Cache& cache, const AgentOptions& options) {
  KVLANE_ASSIGN(auto engine, Engine::create(cache.local_, options, [&](const auto& settings) {
                  return transport::create(options.transport, settings);
                }));
  return Agent(std::move(engine));
}

Agent::Agent(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}

Agent::Agent(Agent&& other) noexcept = default;

Agent& Agent::operator=(Agent&& other) noexcept {
  if (this != &other) {
    close();
    engine_ = std::move(other.engine_);
  }
  return *this;
}

Agent::~Agent() { close(); }

const std::string& Agent::address() const { return engine_->address(); }

Result<Offer> Agent::offer(std::string_view request_id, const BlockTables& blocks,
                           std::int64_t num_tokens, const OfferOptions& options) {
  const auto make_spec = [&] {
    return protocol::make_offer(engine_->cache(), request_id, blocks, num_tokens, options,
                                {secure_random(), secure_random()});
  };
  return start<Offer>(*engine_, RequestKind::offer, &Engine::offer, make_spec, options.after);
}

Result<Hold> Agent::hold(std::span<const std::string> tickets, const HoldOptions& options) {
  const auto make_spec = [&] {
    return protocol::make_hold(tickets, options, engine_->trust().secret());
  };
  return start<Hold>(*engine_, RequestKind::hold, &Engine::pull, make_spec);
}

Result<Pull> Agent::pull(std::span<const std::string> tickets, const BlockTables& blocks,
                         std::int64_t num_tokens, const PullOptions& options) {
  const auto make_spec = [&] {
    return protocol::make_pull(engine_->cache(), tickets, blocks, num_tokens, options,
                               engine_->trust().secret());
  };
  return start<Pull>(*engine_, RequestKind::pull, &Engine::pull, make_spec, options.after);
}

Result<Pull> Agent::pull_by_id(std::string_view request_id, std::span<const std::string> peers,
                               const BlockTables& blocks, std::int64_t num_tokens,
                               const PullOptions& options) {
  const auto make_spec = [&]() -> Result<protocol::PullSpec> {
    std::vector<std::string> addresses;
    for (const std::string& peer : peers) {
      KVLANE_ASSIGN(addresses.emplace_back(), engine_->trust().find_peer(peer));
    }
    return protocol::make_pull_by_id(engine_->cache(), request_id, addresses, blocks, num_tokens,
                                     options);
  };
  return start<Pull>(*engine_, RequestKind::pull, &Engine::pull, make_spec, options.after);
}

Result<> Agent::check_process() const { return engine_->check_process(); }

std::vector<Handle> Agent::poll() { return engine_->poll(); }

AgentStats Agent::stats() const { return engine_->stats(); }

std::string Agent::metrics() const {
  if (!check_process()) return "";
  engine_->metrics().set(stats());
  return Metrics::render(std::array<const Metrics*, 1>{&engine_->metrics()}, /*with_ranks=*/false);
}

std::string Agent::metrics_of(std::span<const Agent> ranks) {
  std::vector<const Metrics*> all;
  for (const Agent& agent : ranks) {
    if (!agent.check_process()) return "";
    agent.engine_->metrics().set(agent.stats());
    all.push_back(&agent.engine_->metrics());
  }
  return Metrics::render(all, /*with_ranks=*/true);
}

void Agent::close() {
  if (engine_) engine_->close();
}

}  // namespace kvlane
