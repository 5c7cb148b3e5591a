#include "kvlane/agent.h"

#include <utility>

#include "agent/engine.h"
#include "core/error.h"
#include "core/random.h"
#include "protocol/requests.h"

namespace kvlane {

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
  KVLANE_ASSIGN(auto spec, protocol::make_offer(engine_->cache(), request_id, blocks, num_tokens,
                                                options, {secure_random(), secure_random()}));
  KVLANE_ASSIGN(const Handle handle, engine_->offer(std::move(spec)));
  return Offer(handle);
}

Result<Hold> Agent::hold(std::span<const std::string> tickets, const HoldOptions& options) {
  KVLANE_ASSIGN(auto spec, protocol::make_hold(tickets, options));
  KVLANE_ASSIGN(const Handle handle, engine_->pull(std::move(spec)));
  return Hold(handle);
}

Result<Pull> Agent::pull(std::span<const std::string> tickets, const BlockTables& blocks,
                         std::int64_t num_tokens, const PullOptions& options) {
  KVLANE_ASSIGN(auto spec,
                protocol::make_pull(engine_->cache(), tickets, blocks, num_tokens, options));
  KVLANE_ASSIGN(const Handle handle, engine_->pull(std::move(spec)));
  return Pull(handle);
}

Result<Pull> Agent::pull_by_id(std::string_view request_id, std::span<const std::string> peers,
                               const BlockTables& blocks, std::int64_t num_tokens,
                               const PullOptions& options) {
  KVLANE_ASSIGN(const auto addresses, engine_->find_peers(peers));
  KVLANE_ASSIGN(auto spec, protocol::make_pull_by_id(engine_->cache(), request_id, addresses,
                                                     blocks, num_tokens, options));
  KVLANE_ASSIGN(const Handle handle, engine_->pull(std::move(spec)));
  return Pull(handle);
}

std::vector<Handle> Agent::poll() { return engine_->poll(); }

AgentStats Agent::stats() const { return engine_->stats(); }

void Agent::close() {
  if (engine_) engine_->close();
}

}  // namespace kvlane
