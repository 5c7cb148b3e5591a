#pragma once

#include <span>

#include "cache/plan.h"

namespace kvlane {

// Fails unless `plans` together supply every head and token of every plane of `decode` exactly
// once.
Result<> check_coverage(const CacheDescription& decode, std::span<const Plan* const> plans);

}  // namespace kvlane
