#include "kernels/product.h"

#include <algorithm>
#include <array>
#include <type_traits>

#include "core/error.h"
#include "core/float_format.h"
#include "core/numbers.h"
#include "kernels/convert.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/product.cc"
#include <hwy/foreach_target.h>  // Before highway.h.

#include <hwy/highway.h>

#include "kernels/cpu/unaligned-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvlane::cpu::HWY_NAMESPACE {
namespace {

using Floats = hn::CappedTag<float, 16>;
using Vector = hn::Vec<Floats>;

HWY_INLINE std::int64_t lanes() { return static_cast<std::int64_t>(hn::Lanes(Floats())); }

// An FP8 code is put in a float16's place, and the hardware widens that, subnormal or not. What the
// two biases differ by goes into the scale.
template <DType kType>
struct Elements {
  static constexpr FloatFormat kFormat = *float_format(kType);
  static constexpr std::int64_t kBytes = kFormat.bits / 8;
  static constexpr float kGain = kBytes == 1 ? static_cast<float>(1 << (15 - kFormat.bias)) : 1;

  static HWY_INLINE Vector read(const std::byte* from) {
    const hn::Rebind<std::int16_t, Floats> halves;
    const auto widen = [&](auto bits) HWY_ATTR {
      return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
    };
    if constexpr (kBytes == 4) {
      return load(Floats(), from);
    } else if constexpr (kType == DType::bfloat16) {
      return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToSigned<Floats>(),
                                                                   load(halves, from))));
    } else if constexpr (kBytes == 2) {
      return widen(load(halves, from));
    } else {
      constexpr int kShift = 10 - kFormat.mantissa_bits;
      const auto shifted = hn::ShiftLeft<kShift>(
          hn::PromoteTo(halves, load(hn::Rebind<std::int8_t, Floats>(), from)));
      return widen(
          hn::And(shifted, hn::Set(halves, static_cast<std::int16_t>(0x8000 | 0x7F << kShift))));
    }
  }

  static HWY_INLINE float read_one(const std::byte* from) {
    std::uint32_t code = 0;
    std::memcpy(&code, from, kBytes);
    return kFormat.value(code) / kGain;
  }
};

template <class From>
struct Row {
  Row(const Matrix& matrix, std::int64_t row)
      : data(static_cast<const std::byte*>(matrix.data) + row * matrix.stride * From::kBytes),
        scales(matrix.scales == nullptr
                   ? nullptr
                   : matrix.scales + row / matrix.block_rows *
                                         divide_up(matrix.columns, matrix.block_columns)) {}

  HWY_INLINE Vector at(std::int64_t column) const {
    return From::read(data + column * From::kBytes);
  }
  HWY_INLINE float one_at(std::int64_t column) const {
    return From::read_one(data + column * From::kBytes);
  }
  HWY_INLINE float scale(std::int64_t block) const {
    return (scales == nullptr ? 1 : scales[block]) * From::kGain;
  }

  const std::byte* data;
  const float* scales;
};

// Of one row with one token. Two chains, because a multiply-add takes several cycles.
struct Sum {
  // Written out, because an implicit one isn't compiled for the instruction set.
  HWY_INLINE Sum() : even(hn::Zero(Floats())), odd(even) {}

  HWY_INLINE void add(Vector first, Vector second, const float* x) {
    even = hn::MulAdd(first, hn::LoadU(Floats(), x), even);
    odd = hn::MulAdd(second, hn::LoadU(Floats(), x + lanes()), odd);
  }
  HWY_INLINE float total() const {
    return hn::GetLane(hn::SumOfLanes(Floats(), hn::Add(even, odd))) + rest;
  }

  Vector even;
  Vector odd;
  float rest = 0;
};

template <class From, int kTokens>
HWY_INLINE void multiply_row(const Matrix& matrix, const Row<From>& row, const float* x, float* out,
                             std::int64_t out_stride) {
  const std::int64_t columns = matrix.columns;
  std::array<float, kTokens> totals{};
  for (std::int64_t at = 0, block = 0; at < columns; ++block) {
    const std::int64_t end = std::min(columns, at + matrix.block_columns);
    Sum sums[kTokens];  // NOLINT(modernize-avoid-c-arrays): as for its constructor
    for (; at + 2 * lanes() <= end; at += 2 * lanes()) {
      const Vector first = row.at(at);
      const Vector second = row.at(at + lanes());
      for (int token = 0; token < kTokens; ++token)
        sums[token].add(first, second, x + token * columns + at);
    }
    for (; at < end; ++at) {
      for (int token = 0; token < kTokens; ++token)
        sums[token].rest += row.one_at(at) * x[token * columns + at];
    }
    for (int token = 0; token < kTokens; ++token)
      totals[token] += sums[token].total() * row.scale(block);
  }
  for (int token = 0; token < kTokens; ++token) out[token * out_stride] = totals[token];
}

template <class From>
void multiply_as(const Matrix& matrix, std::int64_t first, std::int64_t count, const float* x,
                 std::int64_t tokens, float* out) {
  const auto take = [&](auto width) HWY_ATTR {
    for (; tokens >= width; tokens -= width, x += width * matrix.columns, out += width * count) {
      for (std::int64_t i = 0; i < count; ++i)
        multiply_row<From, decltype(width)::value>(matrix, {matrix, first + i}, x, out + i, count);
    }
  };
  take(std::integral_constant<int, 4>());
  take(std::integral_constant<int, 2>());
  take(std::integral_constant<int, 1>());
}

template <class From>
void widen_as(const Matrix& matrix, std::int64_t first, std::int64_t count, float* out) {
  for (std::int64_t i = 0; i < count; ++i, out += matrix.columns) {
    const Row<From> row(matrix, first + i);
    for (std::int64_t at = 0, block = 0; at < matrix.columns; ++block) {
      const std::int64_t end = std::min(matrix.columns, at + matrix.block_columns);
      const float scale = row.scale(block);
      for (; at + lanes() <= end; at += lanes())
        hn::StoreU(hn::Mul(row.at(at), hn::Set(Floats(), scale)), Floats(), out + at);
      for (; at < end; ++at) out[at] = row.one_at(at) * scale;
    }
  }
}

void with_elements(DType dtype, const auto& call) {
  switch (dtype) {
    case DType::float32: return call(Elements<DType::float32>());
    case DType::float16: return call(Elements<DType::float16>());
    case DType::bfloat16: return call(Elements<DType::bfloat16>());
    case DType::float8_e4m3fn: return call(Elements<DType::float8_e4m3fn>());
    case DType::float8_e4m3fnuz: return call(Elements<DType::float8_e4m3fnuz>());
    case DType::float8_e5m2: return call(Elements<DType::float8_e5m2>());
    default: KVLANE_ASSERT(false);
  }
}

void multiply_any(const Matrix& matrix, std::int64_t first, std::int64_t count, const float* x,
                  std::int64_t tokens, float* out) {
  with_elements(matrix.dtype, [&](auto from) {
    multiply_as<decltype(from)>(matrix, first, count, x, tokens, out);
  });
}

void widen_any(const Matrix& matrix, std::int64_t first, std::int64_t count, float* out) {
  with_elements(matrix.dtype,
                [&](auto from) { widen_as<decltype(from)>(matrix, first, count, out); });
}

}  // namespace
}  // namespace kvlane::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvlane::cpu {
HWY_EXPORT(multiply_any);
HWY_EXPORT(widen_any);
}  // namespace kvlane::cpu

namespace kvlane {

using namespace cpu;  // NOLINT(google-build-using-namespace): the macro takes a bare name

void multiply_rows(const Matrix& matrix, std::int64_t first, std::int64_t count, const float* x,
                   std::int64_t tokens, float* out) {
  HWY_DYNAMIC_DISPATCH(multiply_any)(matrix, first, count, x, tokens, out);
}

void widen_rows(const Matrix& matrix, std::int64_t first, std::int64_t count, float* out) {
  if (matrix.dtype != DType::float8_e5m2fnuz)
    return HWY_DYNAMIC_DISPATCH(widen_any)(matrix, first, count, out);
  // Its largest exponent would be a float16's infinity.
  const std::int64_t blocks = divide_up(matrix.columns, matrix.block_columns);
  for (std::int64_t row = first; row < first + count; ++row, out += matrix.columns) {
    for (std::int64_t block = 0, at = 0; block < blocks; ++block, at += matrix.block_columns) {
      convert(
          static_cast<const std::byte*>(matrix.data) + row * matrix.stride + at, matrix.dtype,
          out + at, DType::float32, std::min(matrix.block_columns, matrix.columns - at),
          {matrix.scales == nullptr ? 1 : matrix.scales[row / matrix.block_rows * blocks + block]});
    }
  }
}

}  // namespace kvlane
#endif
