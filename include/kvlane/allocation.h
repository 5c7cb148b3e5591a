#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kvlane/result.h"
#include "kvlane/tensor.h"

namespace kvlane {

struct Allocation {
  TensorView array{};
  std::shared_ptr<const void> owner{};  // The memory lives as long as any copy of this.
};

// A zeroed, row-major array in host memory that peers on this host can map. If all of prefill's
// planes lie in such arrays, a hand-off to them is a single copy. Processes of the same user or
// group can read it.
Result<Allocation> allocate(const std::vector<std::int64_t>& shape, DType dtype);

}  // namespace kvlane
