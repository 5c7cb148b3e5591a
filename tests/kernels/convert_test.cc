// Conversion, amax and the product against references that search and sum in double.
#include "kernels/convert.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <vector>

#include "core/float_format.h"
#include "kernels/quantize.h"
#include "tests/kernels/targets.h"

namespace kvlane::test {
namespace {

constexpr std::array kNarrow{DType::float16,     DType::bfloat16,        DType::float8_e4m3fn,
                             DType::float8_e5m2, DType::float8_e4m3fnuz, DType::float8_e5m2fnuz};

// From the format's definition, and not by FloatFormat::value.
double magnitude_of(const FloatFormat& format, std::uint32_t code) {
  const auto exponent = static_cast<int>(code >> format.mantissa_bits);
  const std::uint32_t one = 1U << format.mantissa_bits;
  return std::ldexp(code % one + (exponent == 0 ? 0 : one),
                    std::max(exponent, 1) - format.bias - format.mantissa_bits);
}

// The nearest finite value, and of two the one with an even code.
float nearest(DType dtype, float x) {
  if (std::isnan(x)) return x;
  const FloatFormat format = *float_format(dtype);
  static std::map<DType, std::vector<double>> tables;
  std::vector<double>& table = tables[dtype];
  while (table.size() <= format.largest) {
    table.push_back(magnitude_of(format, static_cast<std::uint32_t>(table.size())));
  }
  const double wanted = std::min<double>(std::abs(x), table.back());
  auto code = std::ranges::lower_bound(table, wanted) - table.begin();
  if (table[code] != wanted) {
    const double above = table[code] - wanted;
    const double below = wanted - table[code - 1];
    if (below < above || (below == above && code % 2 != 0)) --code;
  }
  if (code == 0 && format.unsigned_zero()) return 0;
  return std::copysign(static_cast<float>(table[code]), x);
}

float element(const void* data, DType dtype, std::int64_t index) {
  std::uint32_t code = 0;
  const std::int64_t bytes = element_bytes(dtype);
  std::memcpy(&code, static_cast<const char*>(data) + index * bytes, bytes);
  return float_format(dtype)->value(code);
}

bool same(float a, float b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

std::vector<std::uint8_t> all_codes(DType dtype) {
  std::vector<std::uint8_t> bytes;
  for (int code = 0; code < 1 << float_format(dtype)->bits; ++code) {
    bytes.push_back(static_cast<std::uint8_t>(code));
    if (element_bytes(dtype) == 2) bytes.push_back(static_cast<std::uint8_t>(code >> 8));
  }
  return bytes;
}

TEST_P(Kernels, EveryCodeConvertsToTheNearestValue) {
  for (const DType from : kNarrow) {
    const std::vector<std::uint8_t> src = all_codes(from);
    const std::int64_t count = std::ssize(src) / element_bytes(from);
    std::vector<std::uint16_t> dst(count);
    for (const DType to : kNarrow) {
      // In segments, since one with a NaN takes another path.
      convert(src.data(), from, dst.data(), to, count, std::vector<Scaling>(count / 64), 64);
      for (std::int64_t i = 0; i < count; ++i) {
        if (same(element(dst.data(), to, i), nearest(to, element(src.data(), from, i)))) continue;
        FAIL() << name(from) << " " << i << " to " << name(to);
      }
    }
  }
}

TEST_P(Kernels, ScaledHalvesRoundOnceOnTheWayToFp8) {
  std::mt19937 random(3);
  std::lognormal_distribution<float> spread(0, 4);
  for (const DType from : {DType::float16, DType::bfloat16}) {
    const std::vector<std::uint8_t> src = all_codes(from);
    std::vector<std::uint8_t> dst(src.size() / 2);
    std::vector<Scaling> scalings(dst.size() / 100 + 1);
    for (const DType to : std::span(kNarrow).last(4)) {
      for (Scaling& scaling : scalings)
        scaling = {random() % 2 == 0 ? 1 : spread(random), -spread(random)};
      convert(src.data(), from, dst.data(), to, std::ssize(dst), scalings, 100);
      for (std::int64_t i = 0; i < std::ssize(dst); ++i) {
        const auto [multiplier, divisor] = scalings[i / 100];
        const float scaled = element(src.data(), from, i) * multiplier / divisor;
        if (!same(element(dst.data(), to, i), nearest(to, scaled))) FAIL() << name(to) << " " << i;
      }
    }
  }
}

TEST_P(Kernels, SegmentsHaveTheirOwnScalesAtAnyLengthAndAddress) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (int trial = 0; trial < 300; ++trial) {
    const DType to = kNarrow[random() % kNarrow.size()];
    const auto count = static_cast<std::int64_t>(random() % 200);
    const auto segment = static_cast<std::int64_t>(1 + random() % 70);
    std::vector<float> values(count);
    for (float& x : values) x = std::ldexp(normal(random), static_cast<int>(random() % 30) - 15);
    std::vector<Scaling> scalings(count / segment + 1);
    for (Scaling& scaling : scalings) scaling = {normal(random), normal(random)};
    std::vector<std::byte> src(1 + count * 4);
    std::ranges::copy(std::as_bytes(std::span(values)), src.begin() + 1);
    std::vector<std::uint8_t> dst(count * element_bytes(to) + 2, 0xAB);

    convert(src.data() + 1, DType::float32, &dst[1], to, count, scalings, segment);
    std::vector<float> found(scalings.size());
    raise_amax(&dst[1], to, count, found, segment);

    std::vector<float> expected(scalings.size());
    for (std::int64_t i = 0; i < count; ++i) {
      const auto [multiplier, divisor] = scalings[i / segment];
      const float rounded = nearest(to, values[i] * multiplier / divisor);
      ASSERT_TRUE(same(element(&dst[1], to, i), rounded)) << trial;
      expected[i / segment] = std::max(expected[i / segment], std::abs(rounded));
    }
    ASSERT_EQ(found, expected) << trial;
    ASSERT_EQ(dst.front(), 0xAB);
    ASSERT_EQ(dst.back(), 0xAB);
  }
}

TEST_P(Kernels, AmaxIsFiniteOnlyIfEveryValueIs) {
  for (const DType dtype : kNarrow) {
    const std::vector<std::uint8_t> codes = all_codes(dtype);
    std::vector<float> found(codes.size() / element_bytes(dtype));
    raise_amax(codes.data(), dtype, std::ssize(found), found, 1);
    for (std::int64_t i = 0; i < std::ssize(found); ++i) {
      if (!same(found[i], std::abs(element(codes.data(), dtype, i)))) FAIL() << name(dtype) << i;
    }
    EXPECT_TRUE(std::isnan(amax(codes.data(), dtype, std::ssize(found)))) << name(dtype);
  }
}

TEST_P(Kernels, ChannelsDivideWhereBlocksMultiply) {
  const auto quantized = [](Granularity granularity) {
    const float x = 0.80859375F;
    std::uint8_t code = 0;
    convert(&x, DType::float32, &code, DType::float8_e4m3fn, 1,
            scaling_for(granularity, scale_for(granularity, 1.078125F)));
    return element(&code, DType::float8_e4m3fn, 0);
  };
  EXPECT_EQ(quantized(Granularity::channel), 320);
  EXPECT_EQ(quantized(Granularity::block), 352);
  EXPECT_EQ(quantized(Granularity::tensor), 352);
}

TEST_P(Kernels, FnuzCodesAreWorthHalf) {
  const std::vector<std::uint8_t> src = all_codes(DType::float8_e4m3fn);
  std::vector<std::uint8_t> dst(src.size());
  halve_to_fnuz(src.data(), dst.data(), 256);
  for (int i = 0; i < 256; ++i) {
    const float half = element(src.data(), DType::float8_e4m3fn, i) / 2;
    EXPECT_TRUE(same(element(dst.data(), DType::float8_e4m3fnuz, i), half == 0 ? 0 : half)) << i;
  }
}

}  // namespace
}  // namespace kvlane::test
