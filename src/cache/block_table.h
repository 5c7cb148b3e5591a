// Checks on the block indices that callers pass.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "cache/local_cache.h"
#include "kvlane/result.h"

namespace kvlane {

enum class Access : std::uint8_t { read, write };

// `what` names an index in the error, as in "source block".
Result<> check_in_range(std::string_view what, std::span<const std::int64_t> blocks,
                        std::int64_t num_blocks);

// Two writes to one block would leave either's bytes.
Result<> check_distinct(std::string_view what, std::span<const std::int64_t> blocks);

// A request's blocks from token 0, for each group.
using Tables = std::vector<std::vector<std::int64_t>>;
using SharedTables = std::shared_ptr<const Tables>;

// Checks and copies a caller's tables. Entries that hold none of `tokens`, or none within their
// group's window, may be anything, as engines leave placeholders there. Those for the tokens from
// `until` on may be missing too. All of these become 0.
Result<SharedTables> make_tables(const LocalCache& cache, const BlockTables& blocks,
                                 TokenRange tokens, Access access, std::int64_t until = kMaxTokens);

// Fails unless two tables for the same tokens agree on those before `until`.
Result<> check_unmoved(const LocalCache& cache, const Tables& before, const Tables& after,
                       TokenRange tokens, std::int64_t until);

// Fails unless the cache can be written, and no byte lies in two of those blocks of its groups.
Result<> check_targets(const LocalCache& cache,
                       std::span<const std::span<const std::int64_t>> blocks);

// How many entries of its tables hold a request's tokens.
std::int64_t count_blocks(const LocalCache& cache, TokenRange tokens);

}  // namespace kvlane
