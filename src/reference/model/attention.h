// Causal grouped-query attention over the paged cache.
#pragma once

#include <cstdint>
#include <span>

#include "reference/model/blas.h"
#include "reference/model/paged_cache.h"

namespace kvlane::model {

// Some consecutive tokens of one sequence, whose earlier ones are in the cache.
struct Piece {
  Blocks blocks;
  std::int64_t position = 0;  // Of the first.
  std::span<const std::int64_t> tokens;
};

// `queries` and `out` have a row for each token of the pieces, whose keys and values must be
// stored.
void attend(const PagedCache& cache, std::int64_t layer, std::int64_t window,
            std::span<const Piece> pieces, const Floats& queries, const Floats& out, int threads);

}  // namespace kvlane::model
