#include "kernels/activation.h"

#include <algorithm>
#include <cmath>
#include <cstddef>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/activation.cc"
#include <hwy/foreach_target.h>  // Before highway.h.

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace kvlane::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Beyond this an exponential is nothing, or all, and subnormal numbers would be slow to sum.
constexpr float kLimit = 60;

float softmax_of(std::span<float> values) {
  const hn::ScalableTag<float> tag;
  const std::size_t lanes = hn::Lanes(tag);
  const std::size_t whole = values.size() - values.size() % lanes;
  auto highest = hn::Set(tag, values[0]);
  for (std::size_t i = 0; i < whole; i += lanes)
    highest = hn::Max(highest, hn::LoadU(tag, &values[i]));
  float largest = hn::GetLane(hn::MaxOfLanes(tag, highest));
  for (const float value : values.subspan(whole)) largest = std::max(largest, value);

  auto sums = hn::Zero(tag);
  for (std::size_t i = 0; i < whole; i += lanes) {
    const auto x = hn::Sub(hn::LoadU(tag, &values[i]), hn::Set(tag, largest));
    const auto floor = hn::Set(tag, -kLimit);
    const auto power = hn::IfThenZeroElse(hn::Lt(x, floor), hn::Exp(tag, hn::Max(x, floor)));
    hn::StoreU(power, tag, &values[i]);
    sums = hn::Add(sums, power);
  }
  float sum = hn::GetLane(hn::SumOfLanes(tag, sums));
  for (float& value : values.subspan(whole))
    sum += value = value - largest < -kLimit ? 0 : std::exp(value - largest);
  const float factor = 1 / sum;
  for (float& value : values) value *= factor;
  return largest + std::log(sum);
}

void gate_of(const float* gate, const float* up, std::span<float> out) {
  const hn::ScalableTag<float> tag;
  std::size_t i = 0;
  for (; i + hn::Lanes(tag) <= out.size(); i += hn::Lanes(tag)) {
    const auto x = hn::LoadU(tag, gate + i);
    const auto power =
        hn::Exp(tag, hn::Clamp(hn::Neg(x), hn::Set(tag, -kLimit), hn::Set(tag, kLimit)));
    hn::StoreU(hn::Mul(hn::Div(x, hn::Add(power, hn::Set(tag, 1))), hn::LoadU(tag, up + i)), tag,
               &out[i]);
  }
  for (; i < out.size(); ++i) out[i] = gate[i] / (1 + std::exp(-gate[i])) * up[i];
}

}  // namespace
}  // namespace kvlane::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvlane::cpu {
HWY_EXPORT(softmax_of);
HWY_EXPORT(gate_of);
}  // namespace kvlane::cpu

namespace kvlane {

using namespace cpu;  // NOLINT(google-build-using-namespace): the macro takes a bare name

float softmax(std::span<float> values) { return HWY_DYNAMIC_DISPATCH(softmax_of)(values); }

void gate_with_silu(const float* gate, const float* up, std::span<float> out) {
  HWY_DYNAMIC_DISPATCH(gate_of)(gate, up, out);
}

}  // namespace kvlane
#endif
