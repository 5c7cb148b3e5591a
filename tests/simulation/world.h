// One seeded run: prefill and decode deployments, a router's traffic between them, and faults.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace kvlane::simulation {

// How many requests ended in each way, as "pull ok" or "offer expired".
using Tally = std::map<std::string, std::int64_t>;

// Throws if a promise is broken. A traced run prints every message and every end.
void simulate(std::uint64_t seed, bool traced, Tally& tally);

}  // namespace kvlane::simulation
