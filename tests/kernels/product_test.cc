#include "kernels/product.h"

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "core/float_format.h"
#include "core/numbers.h"
#include "kernels/activation.h"
#include "kernels/convert.h"
#include "tests/kernels/targets.h"

namespace kvlane::test {
namespace {

std::vector<float> normal_values(std::int64_t count, std::mt19937& random) {
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

TEST_P(Kernels, EveryFiniteCodeIsWidenedExactly) {
  using enum DType;
  for (const DType dtype :
       {float16, bfloat16, float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz}) {
    const FloatFormat format = *float_format(dtype);
    std::vector<std::byte> stored;
    std::vector<float> expected;
    for (std::uint32_t code = 0; code < 2 * format.sign(); ++code) {
      if (!std::isfinite(format.value(code))) continue;
      expected.push_back(format.value(code));
      stored.resize(stored.size() + format.bits / 8);
      std::memcpy(&stored[stored.size() - format.bits / 8], &code, format.bits / 8);
    }
    std::vector<float> wide(expected.size());
    widen_rows({stored.data(), dtype, 1, std::ssize(wide)}, 0, 1, wide.data());
    EXPECT_EQ(wide, expected) << name(dtype);
  }
}

TEST_P(Kernels, ProductsAgreeWithFloat64AndDoNotDependOnTheBatch) {
  constexpr std::int64_t kRows = 9;
  constexpr std::int64_t kColumns = 333;
  constexpr std::int64_t kTokens = 7;
  using enum DType;
  std::mt19937 random(2);
  for (const DType dtype : {float32, float16, bfloat16, float8_e4m3fn, float8_e4m3fnuz}) {
    for (const std::int64_t block : {1, 7, 32, 128, 1000}) {
      std::vector<float> values = normal_values(kRows * (kColumns + 1), random);
      const std::vector<float> scales = normal_values(kRows * kColumns, random);
      const std::vector<float> x = normal_values(kTokens * kColumns, random);
      std::vector<float> stored(values.size());
      convert(values.data(), float32, stored.data(), dtype, std::ssize(values));
      convert(stored.data(), dtype, values.data(), float32, std::ssize(values));
      const Matrix matrix{stored.data(), dtype,         kRows, kColumns,
                          kColumns + 1,  scales.data(), 4,     block};

      std::vector<float> all(kTokens * (kRows - 2));
      std::vector<float> wide(kColumns);
      multiply_rows(matrix, 2, kRows - 2, x.data(), kTokens, all.data());
      for (std::int64_t i = 0; i < std::ssize(all); ++i) {
        const std::int64_t row = 2 + i % (kRows - 2);
        const float* token = &x[i / (kRows - 2) * kColumns];
        widen_rows(matrix, row, 1, wide.data());
        double sum = 0;
        for (std::int64_t j = 0; j < kColumns; ++j) {
          ASSERT_EQ(wide[j], values[row * (kColumns + 1) + j] *
                                 scales[row / 4 * divide_up(kColumns, block) + j / block]);
          sum += double{wide[j]} * token[j];
        }
        float alone = 0;
        multiply_rows(matrix, row, 1, token, 1, &alone);
        ASSERT_NEAR(all[i], sum, 2e-4) << name(dtype) << " " << block;
        ASSERT_EQ(all[i], alone);
      }
    }
  }
}

TEST_P(Kernels, SoftmaxAndSiluAgreeWithFloat64) {
  std::mt19937 random(3);
  for (const std::int64_t count : {1, 7, 64, 1001}) {
    std::vector<float> x = normal_values(count, random);
    for (std::size_t i = 0; i < x.size(); ++i) x[i] *= i % 5 == 1 ? 100.0F : 3.0F;
    double sum = 0;
    for (const double value : x) sum += std::exp(value);
    std::vector<float> shares = x;
    std::vector<float> gated(count);
    EXPECT_NEAR(softmax(shares), std::log(sum), 1e-4);
    gate_with_silu(x.data(), std::vector<float>(count, 2).data(), gated);
    for (std::size_t i = 0; i < x.size(); ++i) {
      ASSERT_NEAR(shares[i], std::exp(double{x[i]}) / sum, 1e-6);
      ASSERT_NEAR(gated[i], 2 * x[i] / (1 + std::exp(-double{x[i]})), 1e-6 * (1 + std::abs(x[i])));
    }
  }
}

}  // namespace
}  // namespace kvlane::test
