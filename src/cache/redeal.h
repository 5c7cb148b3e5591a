// Between two ranks that have different shares of a request's tokens, only the tokens that both
// have are sent. Those lie in neither cache one after the other, so each tile is looked up.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cache/block_table.h"
#include "cache/plan.h"

namespace kvlane {

// One portion's tiles in one side's cache. Its units count through these tiles only.
struct Redeal {
  // How many of its units lie in tiles that end by that token.
  [[nodiscard]] std::int64_t units_before(const Portion& portion, std::int64_t token) const;

  TokenRange units{};
  std::vector<std::int64_t> tiles{};   // Their numbers among all of the request's.
  std::vector<std::int64_t> places{};  // Their distances from the plane's start, in steps.
  std::int64_t step_bytes = 0;
};

// One for each portion, and null for a portion whose shares are equal. Empty if all are.
std::vector<std::shared_ptr<const Redeal>> redeal(const Plan& plan, const LocalCache& cache,
                                                  const Tables& tables, TokenRange tokens);

}  // namespace kvlane
