#include "kernels/convert.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <type_traits>

#include "core/error.h"
#include "core/float_format.h"
#include "kernels/cpu/convert_runs.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/convert.cc"
#include <hwy/foreach_target.h>  // Before highway.h.

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "kernels/cpu/unaligned-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvlane::cpu::HWY_NAMESPACE {
namespace {

constexpr std::size_t kVectorBytes = 64;
using Floats = hn::CappedTag<float, kVectorBytes / sizeof(float)>;
using Ints = hn::RebindToSigned<Floats>;
using FloatVector = hn::Vec<Floats>;
using IntVector = hn::Vec<Ints>;

constexpr std::int32_t kExponentOne = 1 << 23;
constexpr std::int32_t kExponentMask = 0x7F800000;
constexpr std::int32_t kMagnitudeMask = 0x7FFFFFFF;

HWY_INLINE IntVector all(std::int64_t value) {
  return hn::Set(Ints(), static_cast<std::int32_t>(value));
}
HWY_INLINE IntVector bits_of(FloatVector x) { return hn::BitCast(Ints(), x); }
HWY_INLINE FloatVector floats_of(IntVector x) { return hn::BitCast(Floats(), x); }

// A dtype's elements as float32 lanes. Highway's own conversions truncate, or know no NaN.
template <DType kType>
struct Codec {
  static constexpr FloatFormat kFormat = *float_format(kType);
  static constexpr std::int64_t kBytes = kFormat.bits / 8;
  static constexpr int kShift = 23 - kFormat.mantissa_bits;
  static constexpr std::int32_t kRebias = (127 - kFormat.bias) << 23;
  static constexpr std::int32_t kLeastNormal = kRebias + kExponentOne;
  static constexpr std::int32_t kMax = std::bit_cast<std::int32_t>(kFormat.max());
  using Codes = hn::Rebind<hwy::UnsignedFromSize<kBytes>, Ints>;

  static HWY_INLINE FloatVector read(const std::byte* from) {
    if constexpr (kBytes == 4) {
      return load(Floats(), from);
    } else {
      return decode(hn::ShiftLeft<32 - kFormat.bits>(hn::PromoteTo(Ints(), load(Codes(), from))));
    }
  }

  // Codes at the top of their lanes, with zeros below.
  static HWY_INLINE FloatVector decode(IntVector at_top) {
    if constexpr (kRebias == 0) return floats_of(at_top);
    const IntVector code =
        hn::And(hn::ShiftRight<32 - kFormat.bits>(at_top), all(2 * kFormat.sign() - 1));
    return floats_of(hn::Or(decode_magnitude(code), hn::AndNot(all(kMagnitudeMask), at_top)));
  }

  static HWY_INLINE void write(FloatVector x, std::byte* to) {
    const IntVector magnitude = hn::And(bits_of(x), all(kMagnitudeMask));
    const auto nan = hn::Gt(magnitude, all(kExponentMask));
    IntVector code = encode_magnitude(hn::Min(magnitude, all(kMax)));
    IntVector sign = hn::And(hn::ShiftRight<32 - kFormat.bits>(bits_of(x)), all(kFormat.sign()));
    if constexpr (kFormat.unsigned_zero()) sign = hn::IfThenZeroElse(hn::Eq(code, all(0)), sign);
    code = hn::Or(hn::IfThenElse(nan, all(kFormat.nan), code), sign);
    if constexpr (kBytes == 4) {
      store(code, Ints(), to);
    } else {
      store(hn::DemoteTo(Codes(), code), Codes(), to);
    }
  }

  static HWY_INLINE IntVector decode_magnitude(IntVector code) {
    const IntVector magnitude = hn::And(code, all(kFormat.sign() - 1));
    const IntVector normal = hn::Add(hn::ShiftLeft<kShift>(magnitude), all(kRebias));
    const IntVector subnormal = bits_of(
        hn::Sub(floats_of(hn::Add(normal, all(kExponentOne))), floats_of(all(kLeastNormal))));
    const IntVector finite = hn::IfThenElse(hn::Lt(normal, all(kLeastNormal)), subnormal, normal);
    if constexpr (kFormat.unsigned_zero()) {
      return hn::IfThenElse(hn::Eq(code, all(kFormat.nan)), all(kMagnitudeMask), finite);
    }
    // Past the largest, the mantissa tells infinity from NaN, as it does in float32.
    return hn::IfThenElse(hn::Gt(magnitude, all(kFormat.largest)),
                          hn::Or(normal, all(kExponentMask)), finite);
  }

  static HWY_INLINE IntVector encode_magnitude(IntVector magnitude) {
    if constexpr (kShift == 0) {
      return magnitude;
    } else if constexpr (kRebias == 0) {
      const IntVector odd = hn::And(hn::ShiftRight<kShift>(magnitude), all(1));
      return hn::ShiftRight<kShift>(hn::Add(hn::Add(magnitude, odd), all((1 << (kShift - 1)) - 1)));
    } else {
      // Added to a number whose last place is the target's, a value is rounded by the hardware,
      // subnormal or not. What the sum's bits gain is the mantissa, with its leading one.
      const IntVector exponent = hn::Max(hn::And(magnitude, all(kExponentMask)), all(kLeastNormal));
      const IntVector large = hn::Add(exponent, all(std::int64_t{kShift} * kExponentOne));
      const IntVector sum = bits_of(hn::Add(floats_of(magnitude), floats_of(large)));
      return hn::Add(hn::Sub(sum, large),
                     hn::ShiftRight<kShift>(hn::Sub(exponent, all(kLeastNormal))));
    }
  }
};

// Asks for the memory of `ahead` at its i-th element.
template <class From, class To>
HWY_INLINE void prefetch(const ConvertRun& ahead, std::int64_t i) {
  hwy::Prefetch(ahead.src + i * From::kBytes);
  hwy::Prefetch(ahead.dst + i * To::kBytes);
}

#if HWY_TARGET != HWY_SCALAR
using Halves = hn::Repartition<std::uint16_t, Ints>;

// Codec::write of finite values, for the case that counts most: 16 bits to 8. The elements at even
// and at odd places come as two vectors, so that all but the rounding itself works on twice as many
// lanes. Returns their exponents, less the target's least.
template <class To>
HWY_INLINE hn::Vec<Halves> write_pairs(FloatVector even, FloatVector odd, std::byte* to) {
  const Halves halves;
  const hn::Rebind<std::uint8_t, Halves> bytes;
  const auto each = [&](std::int64_t value)
                        HWY_ATTR { return hn::Set(halves, static_cast<std::uint16_t>(value)); };
  const auto interleave = [&](IntVector low, IntVector high) HWY_ATTR {
    return hn::OddEven(hn::BitCast(halves, high), hn::BitCast(halves, low));
  };
  const auto top = interleave(hn::ShiftRight<16>(bits_of(even)), bits_of(odd));
  auto sign = hn::And(top, each(0x8000));
  const auto exponent =
      hn::SaturatedSub(hn::And(top, each(kExponentMask >> 16)), each(To::kLeastNormal >> 16));
  const IntVector large = hn::BitCast(
      Ints(),
      hn::Or(sign, hn::Add(exponent, each((To::kLeastNormal + To::kShift * kExponentOne) >> 16))));
  const auto mantissa =
      interleave(bits_of(hn::Add(even, floats_of(hn::ShiftLeft<16>(large)))),
                 hn::ShiftLeft<16>(bits_of(hn::Add(odd, floats_of(hn::And(large, all(~0xFFFF)))))));
  const auto code = hn::Min(hn::SaturatedAdd(hn::ShiftRight<To::kShift - 16>(exponent), mantissa),
                            each(To::kFormat.largest));
  if constexpr (To::kFormat.unsigned_zero()) sign = hn::IfThenZeroElse(hn::Eq(code, each(0)), sign);
  store(hn::DemoteTo(bytes, hn::BitCast(hn::RebindToSigned<Halves>(),
                                        hn::Or(code, hn::ShiftRight<8>(sign)))),
        bytes, to);
  return exponent;
}

// Returns false, having written some of it wrong, if the run has a value that isn't finite.
template <class From, class To, class Scale>
HWY_INLINE bool convert_pairs(const ConvertRun run, const ConvertRun ahead, Scale scale) {
  const auto step = static_cast<std::int64_t>(hn::Lanes(Halves()));
  const auto pairs_at = [&](std::int64_t i) HWY_ATTR {
    return load(Ints(), run.src + 2 * std::min(i, run.count - step));
  };
  const auto even_at = [&](std::int64_t i)
                           HWY_ATTR { return scale(From::decode(hn::ShiftLeft<16>(pairs_at(i)))); };
  const auto odd_at = [&](std::int64_t i) HWY_ATTR {
    return scale(From::decode(hn::And(pairs_at(i), all(~0xFFFF))));
  };
  // Two steps ahead, because a division takes longer than the CPU looks ahead by itself.
  FloatVector even = even_at(0);
  FloatVector odd = odd_at(0);
  FloatVector next_even = even_at(step);
  FloatVector next_odd = odd_at(step);
  auto highest = hn::Zero(Halves());
  for (std::int64_t i = 0; i < run.count; i += step) {
    prefetch<From, To>(ahead, i);
    const FloatVector later_even = even_at(i + 2 * step);
    const FloatVector later_odd = odd_at(i + 2 * step);
    highest = hn::Max(highest, write_pairs<To>(even, odd, run.dst + i));
    even = next_even;
    odd = next_odd;
    next_even = later_even;
    next_odd = later_odd;
  }
  return hn::AllFalse(Halves(),
                      hn::Eq(highest, hn::Set(Halves(), (kExponentMask - To::kLeastNormal) >> 16)));
}
#endif

// The run's length is a multiple of two vectors. As much of `ahead` is prefetched.
template <class From, class To>
void convert_vectors(const ConvertRun& given, const ConvertRun& given_ahead) {
  // Copies, which the stores can't be taken to change.
  const ConvertRun run = given;
  const ConvertRun ahead = given_ahead;
  const FloatVector multiplier = hn::Set(Floats(), run.scaling.multiplier);
  const FloatVector divisor = hn::Set(Floats(), run.scaling.divisor);
  const auto multiply = [&](FloatVector x) HWY_ATTR { return hn::Mul(x, multiplier); };
  const auto divide = [&](FloatVector x) HWY_ATTR { return hn::Div(x, divisor); };
  const auto scale = [&](FloatVector x) HWY_ATTR {
    return run.scaling.divisor == 1 ? multiply(x) : divide(multiply(x));
  };
#if HWY_TARGET != HWY_SCALAR
  if constexpr (From::kBytes == 2 && To::kBytes == 1) {
    const bool only_divides = run.scaling.multiplier == 1 && run.scaling.divisor != 1;
    if (run.count == 0 || (only_divides ? convert_pairs<From, To>(run, ahead, divide)
                                        : convert_pairs<From, To>(run, ahead, scale)))
      return;
  }
#endif
  for (std::int64_t i = 0; i < run.count; i += static_cast<std::int64_t>(hn::Lanes(Floats()))) {
    prefetch<From, To>(ahead, i);
    To::write(scale(From::read(run.src + i * From::kBytes)), run.dst + i * To::kBytes);
  }
}

// Calls `visit` with the Codec of `dtype`.
template <class Visit>
HWY_INLINE void with_codec(DType dtype, Visit visit) {
  const auto among = [&]<DType... kTypes>() {
    return ((dtype == kTypes && (visit(Codec<kTypes>()), true)) || ...);
  };
  const bool found = among.template operator()<DType::float32, DType::float16, DType::bfloat16,
                                               DType::float8_e4m3fn, DType::float8_e5m2,
                                               DType::float8_e4m3fnuz, DType::float8_e5m2fnuz>();
  KVLANE_ASSERT(found);
}

// The loop for one pair of dtypes.
class Converter {
 public:
  Converter(DType from, DType to) {
    with_codec(from, [&]<class From>(From) {
      with_codec(to, [&]<class To>(To) {
        vectors_ = convert_vectors<From, To>;
        src_bytes_ = From::kBytes;
        dst_bytes_ = To::kBytes;
      });
    });
  }

  // The run from its element `first` on.
  [[nodiscard]] ConvertRun skip(const ConvertRun& run, std::int64_t first) const {
    return {run.src + first * src_bytes_, run.dst + first * dst_bytes_, run.count - first,
            run.scaling};
  }

  void operator()(const ConvertRun& run, const ConvertRun& ahead) const {
    const auto step = static_cast<std::int64_t>(2 * hn::Lanes(Floats()));
    const ConvertRun rest = skip(run, run.count - run.count % step);
    vectors_({run.src, run.dst, run.count - rest.count, run.scaling}, ahead);
    if (rest.count == 0) return;
    std::array<std::byte, 2 * kVectorBytes> padded{};
    std::array<std::byte, 2 * kVectorBytes> converted{};
    std::memcpy(padded.data(), rest.src, rest.count * src_bytes_);
    vectors_({padded.data(), converted.data(), step, run.scaling}, ahead);
    std::memcpy(rest.dst, converted.data(), rest.count * dst_bytes_);
  }

 private:
  void (*vectors_)(const ConvertRun&, const ConvertRun&) = nullptr;
  std::int64_t src_bytes_ = 0;
  std::int64_t dst_bytes_ = 0;
};

void convert_segments(const std::byte* src, DType from, std::byte* dst, DType to,
                      std::int64_t count, std::span<const Scaling> scalings, std::int64_t segment) {
  const Converter converter(from, to);
  for (std::int64_t at = 0, i = 0; at < count; at += segment, ++i) {
    const ConvertRun run =
        converter.skip({src, dst, std::min(count, at + segment), scalings[i]}, at);
    converter(run, converter.skip(run, kConvertAhead));
  }
}

void convert_batch(std::span<const ConvertRun> runs, DType from, DType to) {
  const Converter converter(from, to);
  const ConvertRun* ahead = runs.data();
  std::int64_t lead = 0;  // In elements, from the current run to `ahead`.
  for (const ConvertRun& run : runs) {
    for (; lead < kConvertAhead && ahead != &runs.back(); ++ahead) lead += ahead->count;
    converter(run, *ahead);
    lead -= run.count;
  }
}

// Without their signs, codes are ordered as their magnitudes are, and NaN comes last.
template <class Code>
HWY_INLINE hn::Vec<Code> rank_of(hn::Vec<Code> codes, Code tag, const FloatFormat& format) {
  using Lane = hn::TFromD<Code>;
  const auto magnitude = hn::And(codes, hn::Set(tag, static_cast<Lane>(format.sign() - 1)));
  if (!format.unsigned_zero()) return magnitude;
  return hn::IfThenElse(hn::Eq(codes, hn::Set(tag, static_cast<Lane>(format.nan))), codes,
                        magnitude);
}

template <class Code>
HWY_INLINE std::uint32_t largest_lane(hn::Vec<Code> codes, Code tag) {
  if constexpr (sizeof(hn::TFromD<Code>) == 1) {  // Older Highways can't reduce bytes.
    std::array<std::uint8_t, kVectorBytes> spilled{};
    hn::StoreU(codes, tag, spilled.data());
    return std::ranges::max(spilled);
  } else {
    return hn::GetLane(hn::MaxOfLanes(tag, codes));
  }
}

template <class Codec>
void raise_amax_of(const std::byte* src, std::int64_t count, std::span<float> amax,
                   std::int64_t segment) {
  // The lane types for which every x86 has a maximum.
  using Lane =
      std::conditional_t<Codec::kBytes == 1, std::uint8_t, hwy::SignedFromSize<Codec::kBytes>>;
  const hn::CappedTag<Lane, kVectorBytes / sizeof(Lane)> tag;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(tag));
  const auto ranks = [&](const std::byte* from)
                         HWY_ATTR { return rank_of(load(tag, from), tag, Codec::kFormat); };
  for (std::int64_t begin = 0, i = 0; begin < count; begin += segment, ++i) {
    const std::int64_t end = std::min(count, begin + segment);
    auto top = hn::Zero(tag);
    std::int64_t at = begin;
    for (; at + 2 * lanes <= end; at += 2 * lanes) {
      top = hn::Max(
          top, hn::Max(ranks(src + at * Codec::kBytes), ranks(src + (at + lanes) * Codec::kBytes)));
    }
    for (; at < end; at += lanes) {
      std::array<std::byte, kVectorBytes> padded{};
      std::memcpy(padded.data(), src + at * Codec::kBytes,
                  std::min(lanes, end - at) * Codec::kBytes);
      top = hn::Max(top, ranks(padded.data()));
    }
    const float value = Codec::kFormat.value(largest_lane(top, tag));
    const auto found = std::bit_cast<std::int32_t>(value) & kMagnitudeMask;
    amax[i] = std::bit_cast<float>(std::max(found, std::bit_cast<std::int32_t>(amax[i])));
  }
}

void raise_amax_segments(const std::byte* src, DType dtype, std::int64_t count,
                         std::span<float> amax, std::int64_t segment) {
  with_codec(dtype, [&]<class Codec>(Codec) { raise_amax_of<Codec>(src, count, amax, segment); });
}

// Only the codes of NaN and of the negative zero differ. The compiler vectorizes it.
void halve_codes(const std::uint8_t* src, std::uint8_t* dst, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    const std::uint8_t code = src[i] == 0x80 ? 0 : src[i];
    dst[i] = (code & 0x7F) == 0x7F ? 0x80 : code;
  }
}

}  // namespace
}  // namespace kvlane::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvlane {
namespace cpu {

HWY_EXPORT(convert_segments);
HWY_EXPORT(convert_batch);
HWY_EXPORT(raise_amax_segments);
HWY_EXPORT(halve_codes);

}  // namespace cpu

using namespace cpu;  // NOLINT(google-build-using-namespace): the macro takes a bare name

void convert(const void* src, DType from, void* dst, DType to, std::int64_t count,
             std::span<const Scaling> scalings, std::int64_t segment) {
  const auto kernel = HWY_DYNAMIC_DISPATCH(convert_segments);
  kernel(static_cast<const std::byte*>(src), from, static_cast<std::byte*>(dst), to, count,
         scalings, segment);
}

void cpu::convert_runs(std::span<const ConvertRun> runs, DType from, DType to) {
  HWY_DYNAMIC_DISPATCH(convert_batch)(runs, from, to);
}

void raise_amax(const void* src, DType dtype, std::int64_t count, std::span<float> amax,
                std::int64_t segment) {
  const auto kernel = HWY_DYNAMIC_DISPATCH(raise_amax_segments);
  kernel(static_cast<const std::byte*>(src), dtype, count, amax, segment);
}

void halve_to_fnuz(const void* src, void* dst, std::int64_t count) {
  const auto kernel = HWY_DYNAMIC_DISPATCH(halve_codes);
  kernel(static_cast<const std::uint8_t*>(src), static_cast<std::uint8_t*>(dst), count);
}

}  // namespace kvlane
#endif
