// Products with a matrix as it is stored, in float32. Its values must be finite.
#pragma once

#include <cstdint>

#include "kvlane/tensor.h"

namespace kvlane {

// Row-major, of any dtype that has a FloatFormat: real = stored * the scale of its block.
struct Matrix {
  const void* data = nullptr;
  DType dtype = DType::float32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t stride = columns;  // In elements.
  const float* scales = nullptr;  // A dense grid. Null: all are 1.
  std::int64_t block_rows = rows;
  std::int64_t block_columns = columns;
};

// Those rows' real values, densely.
void widen_rows(const Matrix& matrix, std::int64_t first, std::int64_t count, float* out);

// out[token * count + i] = x[token, :] . row[first + i], for dense `x`. Each is summed in the same
// order whatever else is asked for with it. The dtype may not be e5m2fnuz.
void multiply_rows(const Matrix& matrix, std::int64_t first, std::int64_t count, const float* x,
                   std::int64_t tokens, float* out);

}  // namespace kvlane
