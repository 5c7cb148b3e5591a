#include "cache/block_table.h"

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "core/numbers.h"

namespace kvlane {
namespace {

// The entries that hold the tokens.
Result<std::span<const std::int64_t>> find_used(const LocalGroup& group,
                                                std::span<const std::int64_t> blocks,
                                                TokenRange tokens) {
  if (group.block_size == kMaxTokens && blocks.size() != 1) {
    return invalid(
        "a state takes one block, but {} were given; for pages of tokens, state the group's "
        "block_size",
        blocks.size());
  }
  const std::int64_t needed = divide_up(tokens.end, group.block_size);
  if (std::ssize(blocks) < needed) {
    return invalid("{} tokens need {} blocks of {}, but {} were given", tokens.end, needed,
                   group.block_size, blocks.size());
  }
  const auto used =
      blocks.first(needed).subspan(tokens.last(group.window).begin / group.block_size);
  KVLANE_TRY(check_in_range("block", used, group.num_blocks));
  return used;
}

// By their bytes, since the two groups' blocks may differ in size.
Result<> check_apart(const SharedMemory& shared,
                     std::span<const std::span<const std::int64_t>> in_use) {
  const auto [group, other] = shared.groups;
  const auto [bytes, other_bytes] = shared.block_bytes;
  std::vector<std::int64_t> sorted(in_use[other].begin(), in_use[other].end());
  std::ranges::sort(sorted);
  for (const std::int64_t block : in_use[group]) {
    const auto next = std::ranges::lower_bound(sorted, block * bytes / other_bytes);
    if (next == sorted.end() || *next * other_bytes >= (block + 1) * bytes) continue;
    return invalid("block {} of group {} and block {} of group {} are the same memory", block,
                   group, *next, other);
  }
  return {};
}

}  // namespace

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

Result<> check_targets(const LocalCache& cache,
                       std::span<const std::span<const std::int64_t>> blocks) {
  KVLANE_TRY(Result<>(cache.writable));
  for (const auto used : blocks) KVLANE_TRY(check_distinct("block", used));
  for (const SharedMemory& shared : cache.shared) KVLANE_TRY(check_apart(shared, blocks));
  return {};
}

Result<SharedTables> make_tables(const LocalCache& cache, const BlockTables& blocks,
                                 TokenRange tokens, Access access) {
  KVLANE_TRY(check_range("num_tokens", tokens.end, 0, kMaxTokens));
  KVLANE_TRY(check_range("skip_tokens", tokens.begin, 0, tokens.end));
  const std::size_t groups = cache.groups.size();
  Tables tables(groups);
  if (tokens.size() == 0) return std::make_shared<const Tables>(std::move(tables));
  if (blocks.groups.size() != groups) {
    return invalid("blocks must have a list for each of the cache's {} groups, but has {}", groups,
                   blocks.groups.size());
  }
  std::vector<std::span<const std::int64_t>> in_use(groups);
  for (std::size_t g = 0; g < groups; ++g) {
    const LocalGroup& group = cache.groups[g];
    if (group.block_size == 0) continue;
    const auto used = find_used(group, blocks.groups[g], tokens);
    if (!used) return groups == 1 ? used.error() : used.error().within(fmt::format("group {}", g));
    tables[g].assign(blocks.groups[g].data(), used->data() + used->size());
    in_use[g] = *used;
  }
  if (access == Access::write) KVLANE_TRY(check_targets(cache, in_use));
  return std::make_shared<const Tables>(std::move(tables));
}

std::int64_t count_blocks(const LocalCache& cache, TokenRange tokens) {
  std::int64_t blocks = 0;
  for (const LocalGroup& group : cache.groups) {
    if (group.block_size == 0 || tokens.size() == 0) continue;
    blocks += divide_up(tokens.end, group.block_size) -
              tokens.last(group.window).begin / group.block_size;
  }
  return blocks;
}

}  // namespace kvlane
