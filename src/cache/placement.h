// Where a cache's planes lie in its process. A peer learns that only for the direct path.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "cache/block_table.h"
#include "cache/local_cache.h"

namespace kvlane {

struct PlanePlacement {
  std::uint64_t address = 0;
  std::array<std::uint64_t, 4> strides{};  // In bytes, and in two's complement.

  friend bool operator==(const PlanePlacement&, const PlanePlacement&) = default;
};

struct LayerPlacement {
  std::int64_t group = 0;
  std::int64_t blocks = 0;
  std::vector<PlanePlacement> planes{};

  friend bool operator==(const LayerPlacement&, const LayerPlacement&) = default;
};

using Placement = std::vector<LayerPlacement>;

Placement placement_of(const LocalCache& cache);

// Memory that holds all planes, in ascending order. Neighbours stay apart, since they may be two
// allocations.
std::vector<Extent> extents_of(const LocalCache& cache);

// Some of a peer's memory.
struct Window {
  Extent there;
  std::byte* here;  // Its mapping, or else `there.begin`, which then mustn't be followed.
};

// A peer's cache as it is seen through those windows, in ascending order. It trusts nothing but
// the description, and fails unless every plane lies within a window.
Result<LocalCache> view_peer_cache(const CacheDescription& description, const Placement& placement,
                                   std::span<const Window> windows);

// The entries of an offer's tables that a pull of `tokens` needs. Those that it skips become 0.
Tables tables_for_peer(const LocalCache& cache, const Tables& tables, TokenRange tokens);
// Fails unless reading `tokens` by those tables stays within the peer's cache.
Result<> check_peer_tables(const LocalCache& peer, const Tables& tables, TokenRange tokens);

}  // namespace kvlane
