// One pull's payload from prefill's cache straight into decode's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "cache/selection.h"

namespace kvlane {

// One side's view of a payload.
struct CachePayload {
  const LocalCache& cache;
  const Selection& selection;
};

// Copies and converts a range of whole elements, on several threads if it is long. Both caches must
// be in this process's host memory.
void copy_range(CachePayload from, CachePayload to, std::int64_t offset, std::int64_t bytes);

// Calls `visit` with the range's longest runs that are contiguous on both sides. Neither side may
// convert. It touches no memory.
void for_each_run(
    CachePayload from, CachePayload to, std::int64_t offset, std::int64_t bytes,
    const std::function<void(const std::byte* from, std::byte* to, std::int64_t bytes)>& visit);

// Of those runs within whole tiles, if no two blocks are neighbours.
std::int64_t mean_run_bytes(const Plan& plan, const LocalCache& from, const LocalCache& to);

}  // namespace kvlane
