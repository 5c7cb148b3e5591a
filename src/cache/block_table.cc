#include "cache/block_table.h"

#include <algorithm>
#include <vector>

#include "core/error.h"

namespace kvlane {

Result<> check_in_range(std::string_view what, std::span<const std::int64_t> blocks,
                        std::int64_t num_blocks) {
  for (const std::int64_t block : blocks) {
    if (block < 0 || block >= num_blocks) {
      return invalid("{} {} is out of range; the cache has {} blocks", what, block, num_blocks);
    }
  }
  return {};
}

Result<> check_distinct(std::string_view what, std::span<const std::int64_t> blocks) {
  std::vector<std::int64_t> sorted(blocks.begin(), blocks.end());
  std::ranges::sort(sorted);
  const auto repeated = std::ranges::adjacent_find(sorted);
  if (repeated != sorted.end()) {
    return invalid("{} {} is repeated; each block can be written only once", what, *repeated);
  }
  return {};
}

}  // namespace kvlane
