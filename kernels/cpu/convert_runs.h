#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/convert.h"

namespace kvlane::cpu {

// How far ahead memory is prefetched, in elements. No run is longer.
inline constexpr std::int64_t kConvertAhead = 2048;

struct ConvertRun {
  const std::byte* src;
  std::byte* dst;
  std::int64_t count;
  Scaling scaling;
};

void convert_runs(std::span<const ConvertRun> runs, DType from, DType to);

}  // namespace kvlane::cpu
