#pragma once

#include <cstdint>

namespace kvlane::model {

// Row-major.
struct Floats {
  float* data;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t stride = columns;
};

// out = a * b, or a * transposed(b), with OpenBLAS on the calling thread alone. So the result
// depends on the shapes, and never on how many threads there are.
void multiply(const Floats& a, const Floats& b, const Floats& out);
void multiply_transposed(const Floats& a, const Floats& b, const Floats& out, float factor = 1);

}  // namespace kvlane::model
