#pragma once

#include <cstdint>
#include <span>

namespace kvlane {

// The sum of a[i] * b[i] * scales[i / segment], in float32.
float scaled_dot(const float* a, const float* b, std::int64_t count, std::span<const float> scales,
                 std::int64_t segment);

}  // namespace kvlane
