#include "kernels/quantize.h"

#include <cmath>
#include <vector>

#include "core/numbers.h"
#include "kernels/product.h"

namespace kvlane {

float quantize_token(std::span<float> values, const InputScaling& how) {
  constexpr float kLeastGroupAmax = 1e-10F;
  const std::int64_t count = std::ssize(values);
  const bool grouped = how.group != 0 && !how.fixed;
  const std::int64_t group = grouped ? how.group : count;
  std::vector<float> scales(divide_up(count, group));
  raise_amax(values.data(), DType::float32, count, scales, group);
  const float largest = amax(scales.data(), DType::float32, std::ssize(scales));
  std::vector<Scaling> scalings;
  scalings.reserve(scales.size());
  for (float& scale : scales) {
    const float capped = std::min(scale, how.amax_limit.value_or(scale));
    scale = grouped ? std::max(capped, kLeastGroupAmax) / kFp8Max
                    : how.fixed.value_or(scale_for(Granularity::channel, capped));
    if (grouped && how.power_of_two) scale = round_up_to_e8m0(scale);
    scalings.push_back(scaling_for(how.fixed ? Granularity::tensor : Granularity::channel, scale));
  }
  std::vector<std::byte> codes(count);
  convert(values.data(), DType::float32, codes.data(), DType::float8_e4m3fn, count, scalings,
          group);
  widen_rows({.data = codes.data(),
              .dtype = DType::float8_e4m3fn,
              .rows = 1,
              .columns = count,
              .scales = grouped ? scales.data() : nullptr,
              .block_columns = group},
             0, 1, values.data());
  if (std::isnan(largest)) return largest;
  return grouped ? 1 : scales[0];
}

}  // namespace kvlane
