// The memory of a shard's tensors: its own, or the caller's.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "kvlane/weights.h"
#include "memory/host_buffer.h"
#include "weights/blueprint.h"

namespace kvlane::weights {

class Storage {
 public:
  // Padding is zero, and KV scales are 1. The rest is undefined.
  static Result<Storage> allocate(const Blueprint& blueprint, const Allocate& callers);

  [[nodiscard]] std::byte* data(TensorId tensor) const { return data_[tensor]; }
  [[nodiscard]] float* floats(TensorId tensor) const {
    return reinterpret_cast<float*>(data(tensor));
  }

 private:
  Result<> allocate_own(const std::vector<TensorSpec>& specs);
  Result<> borrow(const std::vector<TensorSpec>& specs, const Allocate& callers);

  std::vector<std::byte*> data_;
  std::optional<HostBuffer> own_;
};

}  // namespace kvlane::weights
