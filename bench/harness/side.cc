#include "bench/harness/side.h"

#include <algorithm>
#include <ctime>

#include "core/error.h"

namespace kvlane::harness {

Result<Pool*> Side::pool(const Form& form) {
  if (!pools_.contains(form)) {
    KVLANE_ASSIGN(Pool pool, Pool::allocate(workload_, form));
    pool.fill();
    pools_.emplace(form, std::move(pool));
  }
  return &pools_.at(form);
}

Result<Agent*> Side::agent(const Route& route, const Form& form) {
  const std::pair key(route, form);
  if (!agents_.contains(key)) {
    AgentOptions options = options_;
    options.shared_memory = route.shared_memory;
    if (!route.transport.empty()) options.transport = route.transport;
    if (!route.card.empty()) {
      options.devices = {route.card};
      // What they have pinned would count against this one.
      std::erase_if(agents_, [](const auto& entry) { return !entry.first.first.card.empty(); });
    }
    KVLANE_ASSIGN(const Pool* memory, pool(form));
    KVLANE_ASSIGN(const Cache cache, memory->cache());
    KVLANE_ASSIGN(Agent agent, Agent::create(cache, options));
    agents_.emplace(key, std::move(agent));
  }
  return &agents_.at(key);
}

Usage Side::usage() const {
  Usage usage{.cpu_seconds = static_cast<double>(std::clock()) / CLOCKS_PER_SEC};
  for (const auto& [key, agent] : agents_)
    usage.staging_bytes = std::max(usage.staging_bytes, agent.stats().staging_bytes);
  return usage;
}

}  // namespace kvlane::harness
