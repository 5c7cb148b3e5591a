#include "cache/block_table.h"

#include <algorithm>
#include <vector>

#include <boost/unordered/unordered_flat_set.hpp>

#include "core/error.h"

namespace kvlane {
namespace {

// The entries that hold those of the tokens which come before `until`.
Result<std::span<const std::int64_t>> find_used(const LocalGroup& group,
                                                std::span<const std::int64_t> blocks,
                                                TokenRange tokens, std::int64_t until) {
  const TokenRange entries = group.entries(tokens, until);
  if (entries.size() == 0) return blocks.first(0);
  if (group.block_size == kMaxTokens && blocks.size() != 1) {
    return invalid(
        "a state takes one block, but {} were given; for pages of tokens, state the group's "
        "block_size",
        blocks.size());
  }
  if (std::ssize(blocks) < entries.end) {
    return invalid("{} tokens need {} blocks of {}, but {} were given", std::min(until, tokens.end),
                   entries.end, group.block_size, blocks.size());
  }
  const auto used = blocks.subspan(entries.begin, entries.size());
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
  boost::unordered_flat_set<std::int64_t> seen;
  seen.reserve(blocks.size());
  for (const std::int64_t block : blocks) {
    if (!seen.insert(block).second)
      return invalid("{} {} is repeated; each block can be written only once", what, block);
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
                                 TokenRange tokens, Access access, std::int64_t until) {
  KVLANE_TRY(check_range("num_tokens", tokens.end, 0, kMaxTokens));
  KVLANE_TRY(check_range("skip_tokens", tokens.begin, 0, tokens.end));
  const std::size_t groups = cache.groups.size();
  const bool needs_any = tokens.size() != 0 && until != 0;
  if (needs_any && blocks.groups.size() != groups) {
    return invalid("blocks must have a list for each of the cache's {} groups, but has {}", groups,
                   blocks.groups.size());
  }
  Tables tables(groups);
  std::vector<std::span<const std::int64_t>> in_use(groups);
  for (std::size_t g = 0; g < groups; ++g) {
    const LocalGroup& group = cache.groups[g];
    if (needs_any) {
      const auto used = find_used(group, blocks.groups[g], tokens, until);
      if (!used)
        return groups == 1 ? used.error() : used.error().within(fmt::format("group {}", g));
      in_use[g] = *used;
    }
    const TokenRange entries = group.entries(tokens);
    if (entries.size() == 0) continue;
    tables[g].resize(entries.end);
    std::ranges::copy(in_use[g], tables[g].begin() + entries.begin);
  }
  if (needs_any && access == Access::write) KVLANE_TRY(check_targets(cache, in_use));
  return std::make_shared<const Tables>(std::move(tables));
}

Result<> check_unmoved(const LocalCache& cache, const Tables& before, const Tables& after,
                       TokenRange tokens, std::int64_t until) {
  for (std::size_t g = 0; g < cache.groups.size(); ++g) {
    const TokenRange entries = cache.groups[g].entries(tokens, until);
    for (std::int64_t i = entries.begin; i < entries.end; ++i) {
      if (before[g][i] == after[g][i]) continue;
      return invalid("entry {} of group {} is block {}, but was block {} when it was marked ready",
                     i, g, after[g][i], before[g][i]);
    }
  }
  return {};
}

std::int64_t count_blocks(const LocalCache& cache, TokenRange tokens) {
  std::int64_t blocks = 0;
  for (const LocalGroup& group : cache.groups) blocks += group.entries(tokens).size();
  return blocks;
}

}  // namespace kvlane
