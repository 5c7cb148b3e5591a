// The one form of a weight's scales: a grid of float32, in which real = fp8 * scale.
#pragma once

#include <cstdint>
#include <vector>

#include "kvlane/result.h"
#include "weights/plan/scheme.h"
#include "weights/read/source.h"

namespace kvlane::weights {

struct Scales {
  // Those of a matrix of `rows` by `columns`. With `or_single`, one value may stand for them all.
  static Result<Scales> read(const Source& source, const Scheme& scheme, std::int64_t rows,
                             std::int64_t columns, bool or_single);

  // Those of a row of the matrix, and the place among them of one of its columns.
  [[nodiscard]] const float* row_of(std::int64_t row) const {
    return &values[(row - first_row) / block.rows * grid_columns];
  }
  [[nodiscard]] std::int64_t cell_in_row(std::int64_t column) const {
    return (column - first_column) / block.columns;
  }

  Block block{};
  std::int64_t grid_columns = 1;
  std::vector<float> values{};
  std::int64_t first_row = 0;  // Where in the matrix the grid begins.
  std::int64_t first_column = 0;
};

// What a scale of that shape looks like, for a matrix of `rows` rows.
Granularity granularity_of(const Shape& shape, std::int64_t rows);

// Input and KV scales are divided by. One that was never calibrated is 0, and can't be.
bool is_divisor(float scale);
// Fails for a value that is neither that nor, with `or_zero`, next to 0.
Result<> check_scale(const Source& source, float value, bool or_zero);

}  // namespace kvlane::weights
