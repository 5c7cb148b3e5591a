// The bit layouts of the floating-point dtypes: a sign, an exponent and a mantissa.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <optional>

#include "kvlane/tensor.h"

namespace kvlane {

struct FloatFormat {
  int bits;
  int mantissa_bits;
  int bias;
  std::uint32_t largest;  // The code of the largest finite value.
  std::uint32_t nan;      // The code that a NaN is written as.
  bool has_infinity;      // If so, its code follows `largest`.

  constexpr std::uint32_t sign() const { return std::uint32_t{1} << (bits - 1); }
  // The fnuz formats have one zero, and use the other's code for NaN.
  constexpr bool unsigned_zero() const { return nan == sign(); }
  constexpr float max() const { return value(largest); }

  // Exact, and the same whether or not the CPU flushes subnormal numbers.
  constexpr float value(std::uint32_t code) const {
    const std::uint32_t magnitude = code & (sign() - 1);
    float result = std::numeric_limits<float>::quiet_NaN();
    if (has_infinity && magnitude == largest + 1) result = std::numeric_limits<float>::infinity();
    if (magnitude <= largest && code != nan) {
      const std::uint32_t rebias = static_cast<std::uint32_t>(127 - bias) << 23;
      const std::uint32_t wide = (magnitude << (23 - mantissa_bits)) + rebias;
      result = std::bit_cast<float>(wide);
      if (magnitude >> mantissa_bits == 0 && rebias != 0) {
        result = std::bit_cast<float>(wide + (1 << 23)) - std::bit_cast<float>(rebias + (1 << 23));
      }
    }
    return (code & sign()) != 0 ? -result : result;
  }
};

// Nothing for integers, nor for e8m0, which has no sign and no zero.
constexpr std::optional<FloatFormat> float_format(DType dtype) {
  switch (dtype) {
    case DType::float32: return FloatFormat{32, 23, 127, 0x7F7FFFFF, 0x7FC00000, true};
    case DType::float16: return FloatFormat{16, 10, 15, 0x7BFF, 0x7E00, true};
    case DType::bfloat16: return FloatFormat{16, 7, 127, 0x7F7F, 0x7FC0, true};
    case DType::float8_e4m3fn: return FloatFormat{8, 3, 7, 0x7E, 0x7F, false};
    case DType::float8_e5m2: return FloatFormat{8, 2, 15, 0x7B, 0x7F, true};
    case DType::float8_e4m3fnuz: return FloatFormat{8, 3, 8, 0x7F, 0x80, false};
    case DType::float8_e5m2fnuz: return FloatFormat{8, 2, 16, 0x7F, 0x80, false};
    default: return std::nullopt;
  }
}

constexpr bool is_fp8(DType dtype) { return float_format(dtype) && float_format(dtype)->bits == 8; }
// float32, float16 or bfloat16.
constexpr bool is_wide(DType dtype) { return float_format(dtype) && !is_fp8(dtype); }

// 2 to the power of code - 127.
constexpr float e8m0_value(std::uint8_t code) {
  if (code == 0xFF) return std::numeric_limits<float>::quiet_NaN();
  return code == 0 ? 0x1p-127F : std::bit_cast<float>(std::uint32_t{code} << 23);
}

}  // namespace kvlane
