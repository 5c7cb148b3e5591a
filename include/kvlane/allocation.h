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

// A zeroed, row-major array that peers on this host can map. If all of prefill's planes lie in such
// arrays, a hand-off to a cache on the same kind of device is a single copy. Processes of the same
// user or group can read it; on a GPU, the agent's peers can read and write it.
Result<Allocation> allocate(const std::vector<std::int64_t>& shape, DType dtype,
                            Device device = {});

}  // namespace kvlane
