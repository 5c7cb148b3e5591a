// The memory of a shard's tensors: its own or the caller's, the host's or a GPU's.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "kvlane/weights.h"
#include "weights/plan/blueprint.h"

namespace kvlane::weights {

// Copies share the memory, but not what they have fetched.
class Storage {
 public:
  // Padding is zero, and KV scales are 1. The rest is undefined.
  static Result<Storage> allocate(const Blueprint& blueprint, const ShardOptions& options);

  [[nodiscard]] Gpu* gpu() const { return gpu_; }
  [[nodiscard]] Device device() const;
  [[nodiscard]] std::byte* data(TensorId tensor) const;
  [[nodiscard]] float* floats(TensorId tensor) const {
    return reinterpret_cast<float*>(data(tensor));
  }

  // Scales and vectors are small, and are laid out by the CPU. From fetch to put_back, `data` is
  // host memory. For the host's own tensors both do nothing.
  Result<> fetch(TensorId tensor);
  Result<> put_back(TensorId tensor);
  Result<> put_back_all();

 private:
  Result<> allocate_own(const std::vector<TensorSpec>& specs);
  Result<> borrow(const std::vector<TensorSpec>& specs, const ShardOptions& options);
  Result<> zero(std::span<const std::span<std::byte>> tensors) const;

  Gpu* gpu_ = nullptr;
  std::vector<std::span<std::byte>> tensors_;
  std::shared_ptr<void> own_;
  std::map<TensorId, std::vector<std::byte>> fetched_;
};

}  // namespace kvlane::weights
