// A thread's elements, as their codes: reading, converting and writing them.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "core/float_format.h"
#include "kernels/convert.h"
#include "kernels/cuda/thread.h"

namespace kvlane::cuda {

// So that even FP8 fills a Vector.
inline constexpr std::uint32_t kLanes = sizeof(Vector);

using Codes = std::array<std::uint32_t, kLanes>;

KVLANE_BODY bool fills_vectors(const std::byte* place, std::uint32_t count) {
  return count == kLanes && reinterpret_cast<std::uintptr_t>(place) % sizeof(Vector) == 0;
}

template <std::uint32_t kBytes>
KVLANE_BODY void read_vectors(const std::byte* from, Codes& codes) {
  KVLANE_UNROLL
  for (std::size_t part = 0; part < kBytes; ++part) {
    const auto vector = load<Vector>(from + part * sizeof(Vector));
    KVLANE_UNROLL
    for (std::uint32_t at = 0; at < sizeof(Vector); at += kBytes)
      codes[(part * sizeof(Vector) + at) / kBytes] =
          vector.words[at / 4] >> at % 4 * 8 & ~0U >> (32 - 8 * kBytes);
  }
}

template <std::uint32_t kBytes>
KVLANE_BODY void write_vectors(const Codes& codes, std::byte* to) {
  KVLANE_UNROLL
  for (std::size_t part = 0; part < kBytes; ++part) {
    Vector vector{};
    KVLANE_UNROLL
    for (std::uint32_t at = 0; at < sizeof(Vector); at += kBytes)
      vector.words[at / 4] |= codes[(part * sizeof(Vector) + at) / kBytes] << at % 4 * 8;
    store(vector, to + part * sizeof(Vector));
  }
}

// Both take `count` elements of `bytes` bytes, at any alignment. The other lanes read as zero.
KVLANE_BODY Codes read_codes(const std::byte* from, std::uint32_t bytes, std::uint32_t count) {
  Codes codes{};
  if (!fills_vectors(from, count)) {
    KVLANE_UNROLL
    for (std::uint32_t i = 0; i < kLanes; ++i) {
      for (std::uint32_t at = 0; i < count && at < bytes; ++at)
        codes[i] |= std::uint32_t{load<std::uint8_t>(from++)} << 8 * at;
    }
  } else if (bytes == 1) {
    read_vectors<1>(from, codes);
  } else if (bytes == 2) {
    read_vectors<2>(from, codes);
  } else {
    read_vectors<4>(from, codes);
  }
  return codes;
}

KVLANE_BODY void write_codes(const Codes& codes, std::uint32_t bytes, std::uint32_t count,
                             std::byte* to) {
  if (!fills_vectors(to, count)) {
    KVLANE_UNROLL
    for (std::uint32_t i = 0; i < kLanes; ++i) {
      for (std::uint32_t at = 0; i < count && at < bytes; ++at)
        store(static_cast<std::uint8_t>(codes[i] >> 8 * at), to++);
    }
  } else if (bytes == 1) {
    write_vectors<1>(codes, to);
  } else if (bytes == 2) {
    write_vectors<2>(codes, to);
  } else {
    write_vectors<4>(codes, to);
  }
}

// The bits of a code's magnitude as a float32, which order as the magnitudes do, with NaN last.
KVLANE_BODY std::uint32_t rank_of(const FloatFormat& format, std::uint32_t code) {
  return std::bit_cast<std::uint32_t>(format.value(code)) & 0x7FFFFFFF;
}

// As kvlane::convert. A GPU's arithmetic drops a NaN's sign, so the sign goes its own way.
KVLANE_BODY std::uint32_t convert_code(std::uint32_t code, const FloatFormat& from,
                                       const FloatFormat& to, Scaling scaling) {
  const std::uint32_t sign = (code & from.sign()) != 0 ? to.sign() : 0;
  const float scaled =
      std::bit_cast<float>(rank_of(from, code)) * scaling.multiplier / scaling.divisor;
  const std::uint32_t magnitude = std::bit_cast<std::uint32_t>(scaled) & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return to.nan | sign;

  const std::uint32_t shift = 23 - to.mantissa_bits;
  const std::uint32_t rebias = static_cast<std::uint32_t>(127 - to.bias) << 23;
  std::uint32_t result = magnitude;
  if (magnitude < rebias + (1 << 23) && shift != 0) {
    // Added to a number whose last place is the least subnormal, it is rounded by the hardware.
    const std::uint32_t large = rebias + ((shift + 1) << 23);
    result = std::bit_cast<std::uint32_t>(scaled + std::bit_cast<float>(large)) - large;
  } else if (shift != 0) {
    result = (magnitude - rebias + (magnitude >> shift & 1) + (1U << (shift - 1)) - 1) >> shift;
  }
  if (result > to.largest) result = to.largest;
  return result == 0 && to.unsigned_zero() ? 0 : result | sign;
}

}  // namespace kvlane::cuda
