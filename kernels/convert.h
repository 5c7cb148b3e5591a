// Conversion among the dtypes that have a FloatFormat. Elements are dense, and need no alignment.
#pragma once

#include <cstdint>
#include <span>

#include "kvlane/tensor.h"

namespace kvlane {

struct Scaling {
  float multiplier = 1;
  float divisor = 1;
};

// In float32: dst = round_to_nearest_even(clamp((src * multiplier) / divisor)), with a true
// division, and clamped to the finite values of `to`. NaN stays NaN. Each scaling covers the next
// `segment` elements. `dst` may be `src` if their elements are of one size.
void convert(const void* src, DType from, void* dst, DType to, std::int64_t count,
             std::span<const Scaling> scalings, std::int64_t segment);

inline void convert(const void* src, DType from, void* dst, DType to, std::int64_t count,
                    Scaling scaling = {}) {
  convert(src, from, dst, to, count, {&scaling, 1}, count);
}

// Raises amax[i] to the largest magnitude in the i-th `segment` elements. A NaN outranks infinity,
// so an amax is finite only if all that it has seen is.
void raise_amax(const void* src, DType dtype, std::int64_t count, std::span<float> amax,
                std::int64_t segment);

inline float amax(const void* src, DType dtype, std::int64_t count) {
  float result = 0;
  raise_amax(src, dtype, count, {&result, 1}, count);
  return result;
}

// Recodes e4m3fn as e4m3fnuz, in which each value is half of what it was.
void halve_to_fnuz(const void* src, void* dst, std::int64_t count);

}  // namespace kvlane
