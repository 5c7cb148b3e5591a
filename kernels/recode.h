// Copies between a walk and dense memory that convert on their way.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/convert.h"
#include "kernels/walk.h"

namespace kvlane {

// Element i of a walk takes scalings[outer.at(i) * inner.count + inner.at(i)].
struct ScalingPattern {
  // One of the walk's axes: `count` values in turn, each for `step` elements.
  struct Cycle {
    [[nodiscard]] std::int64_t at(std::int64_t element) const { return element / step % count; }

    std::int64_t count = 1;
    std::int64_t step = 1;
  };

  std::span<const Scaling> scalings;
  Cycle outer{};
  Cycle inner{};
};

// Converts `count` elements, from the walk's element `first` on: out of the walk into `dense`, or
// the reverse. Where the dtypes are equal, and so are a multiplier and its divisor, bytes are
// copied.
void recode(Direction direction, const Walk& walk, std::int64_t first, std::int64_t count,
            std::byte* dense, DType from, DType to, const ScalingPattern& pattern);

}  // namespace kvlane
