#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace kvlane::transport {

// Staging slots that all links of one direction share.
class SlotPool {
 public:
  // Cuts `memory`, which must outlive the pool, into slots of kSlotBytes.
  explicit SlotPool(std::span<std::byte> memory);

  // A slot for a link that has `held` already, or null. Half of the pool is kept for links that
  // have none, so that stalled peers sitting on their slots can't starve the others.
  [[nodiscard]] std::byte* take(std::size_t held);
  void give_back(std::byte* slot);

 private:
  std::vector<std::byte*> free_;  // A stack: the slot used last is still in the cache.
  std::size_t reserved_;
};

}  // namespace kvlane::transport
