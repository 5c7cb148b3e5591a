// A plan applied to one request's tokens and one side's blocks.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "cache/block_table.h"
#include "cache/local_cache.h"
#include "cache/plan.h"
#include "kernels/walk.h"
#include "kvlane/result.h"

namespace kvlane {

// The blocks of a request, from token 0.
using BlockTable = std::shared_ptr<const std::vector<std::int64_t>>;

struct TokenRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
  friend bool operator==(const TokenRange&, const TokenRange&) = default;
};

// Checks and copies a caller's table. Entries that hold none of `tokens` may be anything, as
// engines leave placeholders there.
Result<BlockTable> make_block_table(const LocalCache& cache, std::span<const std::int64_t> blocks,
                                    TokenRange tokens, Access access);

struct Selection {
  // The length of the stream.
  [[nodiscard]] std::int64_t bytes() const { return tokens.size() * plan->token_bytes(); }

  // Replaces `walks` with those that hold bytes [offset, offset + length) of the stream, and
  // returns where in them that range starts.
  std::int64_t walk(const LocalCache& cache, std::int64_t offset, std::int64_t length,
                    std::vector<Walk>& walks) const;

  std::shared_ptr<const Plan> plan;
  BlockTable blocks;
  TokenRange tokens;
};

}  // namespace kvlane
