#pragma once

#include "kvlane/agent.h"
#include "tests/support/results.h"
#include "tests/support/test_cache.h"

namespace kvlane::test {

// An agent with a cache of its own.
struct Rank {
  explicit Rank(const CacheShape& shape = {}, const AgentOptions& options = {})
      : cache(shape), agent(must(Agent::create(cache.cache(), options))) {}

  TestCache cache;
  Agent agent;
};

}  // namespace kvlane::test
