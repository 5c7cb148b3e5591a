// The memory that chunks pass through, and its budget.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "memory/host_buffer.h"
#include "transport/backend.h"

namespace kvlane::transport {

// Slots of kSlotBytes, for the chunks that a library moves.
class SlotPool {
 public:
  static Result<std::unique_ptr<SlotPool>> allocate(std::size_t slots);

  [[nodiscard]] LinkMemory& memory() { return memory_; }

  // A slot for a link that has `held` already, or null. Half of the slot pool is kept for links
  // that have none, so that stalled peers sitting on their slots can't starve the others.
  [[nodiscard]] std::byte* take(std::size_t held);
  void give_back(std::byte* slot) { free_.push_back(slot); }

 private:
  explicit SlotPool(HostBuffer buffer);

  HostBuffer buffer_;
  LinkMemory memory_;
  std::vector<std::byte*> free_;  // A stack: the slot used last is still in the cache.
  std::size_t reserved_;
};

enum class SlotUse : std::uint8_t { send, receive };

// Of the budget, a quarter is for sending, a quarter for receiving and half for rings. Each is
// allocated when it is first needed.
class Staging {
 public:
  explicit Staging(std::size_t budget_bytes) : budget_bytes_(budget_bytes) {}

  Result<SlotPool*> slot_pool(SlotUse use);

  [[nodiscard]] bool reserve_ring(std::size_t bytes);
  void release_ring(std::size_t bytes) { ring_bytes_ -= bytes; }
  [[nodiscard]] std::size_t allocated_bytes() const { return slot_bytes_ + ring_bytes_; }

 private:
  std::size_t budget_bytes_;
  std::array<std::unique_ptr<SlotPool>, 2> slot_pools_;
  std::atomic<std::size_t> slot_bytes_ = 0;
  std::atomic<std::size_t> ring_bytes_ = 0;
};

}  // namespace kvlane::transport
