#include "kernels/quantize.h"

#include <cmath>
#include <vector>

#include "kernels/product.h"

namespace kvlane {

float quantize_token(std::span<float> values, std::optional<float> static_scale,
                     std::optional<float> amax_limit) {
  const std::int64_t count = std::ssize(values);
  const float largest = amax(values.data(), DType::float32, count);
  const float scale = static_scale.value_or(
      scale_for(Granularity::channel, std::min(largest, amax_limit.value_or(largest))));
  std::vector<std::byte> codes(count);
  convert(values.data(), DType::float32, codes.data(), DType::float8_e4m3fn, count,
          scaling_for(static_scale ? Granularity::tensor : Granularity::channel, scale));
  widen_rows({codes.data(), DType::float8_e4m3fn, 1, count}, 0, 1, values.data());
  return std::isnan(largest) ? largest : scale;
}

}  // namespace kvlane
