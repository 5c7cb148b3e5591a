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
enum class Granularity : std::uint8_t { tensor, channel, block };

inline constexpr float kFp8Max = float_format(DType::float8_e4m3fn)->max();

// Always above zero, with a finite reciprocal.
constexpr float scale_for(Granularity granularity, float amax, bool power_of_two = false) {
  float scale = amax == 0 ? 1 : std::max(amax / kFp8Max, std::numeric_limits<float>::min());
  if (granularity == Granularity::channel) scale = std::max(amax / kFp8Max, 1 / (kFp8Max * 512));
  if (granularity == Granularity::block) scale = std::max(amax, 1e-4F) / kFp8Max;
  if (!power_of_two) return scale;
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(scale) + 0x7FFFFF) & 0x7F800000);
}

constexpr Scaling scaling_for(Granularity granularity, float scale) {
  if (granularity == Granularity::channel) return {.divisor = scale};
  return {.multiplier = 1 / scale};
}

// Rounds one token's activations to e4m3fn, in place, and returns their scale: NaN if one of them
// is.
float quantize_token(std::span<float> values, std::optional<float> static_scale,
                     std::optional<float> amax_limit);

}  // namespace kvlane
