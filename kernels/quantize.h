// How an amax becomes a scale for e4m3fn, and how values are brought into that scale. Dividing and
// multiplying by the reciprocal round differently; each rule here is the one that vLLM uses.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>

#include "core/float_format.h"
#include "kernels/convert.h"

namespace kvlane {

// What one scale covers. A channel is a row: of a weight, or of activations, where it is a token.
// A group is MXFP8's: a piece of a row, whose scale is a power of two.
enum class Granularity : std::uint8_t { tensor, channel, block, group };

inline constexpr float kFp8Max = float_format(DType::float8_e4m3fn)->max();

// The least e8m0 value that is as large. The least of all, 2^-127, is a subnormal float32.
constexpr float round_up_to_e8m0(float scale) {
  constexpr std::uint32_t kLeast = 0x400000;
  const auto bits = std::bit_cast<std::uint32_t>(scale);
  return std::bit_cast<float>(bits <= kLeast ? kLeast : (bits + 0x7FFFFF) & 0x7F800000);
}

// Of a value that round_up_to_e8m0 gave.
constexpr std::uint8_t e8m0_code(float scale) {
  return static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(scale) >> 23);
}

// Always above zero, with a finite reciprocal.
constexpr float scale_for(Granularity granularity, float amax, bool power_of_two = false) {
  if (granularity == Granularity::group) return round_up_to_e8m0(amax / kFp8Max);
  float scale = amax == 0 ? 1 : std::max(amax / kFp8Max, std::numeric_limits<float>::min());
  if (granularity == Granularity::channel) scale = std::max(amax / kFp8Max, 1 / (kFp8Max * 512));
  if (granularity == Granularity::block) scale = std::max(amax, 1e-4F) / kFp8Max;
  return power_of_two ? round_up_to_e8m0(scale) : scale;
}

constexpr Scaling scaling_for(Granularity granularity, float scale) {
  if (granularity == Granularity::channel) return {.divisor = scale};
  // By its bits, since a CPU that flushes subnormal numbers would divide by zero.
  if (granularity == Granularity::group)
    return {.multiplier = std::bit_cast<float>((254U - e8m0_code(scale)) << 23)};
  return {.multiplier = 1 / scale};
}

// How a module's activations get their scales.
struct InputScaling {
  std::optional<float> fixed{};
  std::optional<float> amax_limit{};
  std::int64_t group = 0;     // The values under one dynamic scale. 0: the whole token.
  bool power_of_two = false;  // Of a group's scale.
};

// Rounds one token's activations to e4m3fn, in place, and returns their scale: NaN if one of them
// is. Groups are multiplied by their own scales, and so leave the token a scale of 1.
float quantize_token(std::span<float> values, const InputScaling& how);

}  // namespace kvlane
