#include "kernels/product.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/product.cc"
#include <hwy/foreach_target.h>  // Before highway.h.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace kvlane::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

float dot_segments(const float* a, const float* b, std::int64_t count,
                   std::span<const float> scales, std::int64_t segment) {
  const hn::ScalableTag<float> tag;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(tag));
  auto total = hn::Zero(tag);
  float rest = 0;
  for (std::int64_t at = 0, i = 0; at < count; ++i) {
    const std::int64_t end = std::min(count, at + segment);
    auto even = hn::Zero(tag);
    auto odd = hn::Zero(tag);
    for (; at + 2 * lanes <= end; at += 2 * lanes) {
      even = hn::MulAdd(hn::LoadU(tag, a + at), hn::LoadU(tag, b + at), even);
      odd = hn::MulAdd(hn::LoadU(tag, a + at + lanes), hn::LoadU(tag, b + at + lanes), odd);
    }
    total = hn::MulAdd(hn::Add(even, odd), hn::Set(tag, scales[i]), total);
    for (; at < end; ++at) rest += a[at] * b[at] * scales[i];
  }
  return hn::GetLane(hn::SumOfLanes(tag, total)) + rest;
}

}  // namespace
}  // namespace kvlane::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvlane::cpu {
HWY_EXPORT(dot_segments);
}  // namespace kvlane::cpu

float kvlane::scaled_dot(const float* a, const float* b, std::int64_t count,
                         std::span<const float> scales, std::int64_t segment) {
  using namespace cpu;  // NOLINT(google-build-using-namespace): the macro takes a bare name
  return HWY_DYNAMIC_DISPATCH(dot_segments)(a, b, count, scales, segment);
}
#endif
