#include "transport/staging.h"

#include <utility>

#include "core/error.h"

namespace kvlane::transport {

Result<std::unique_ptr<SlotPool>> SlotPool::allocate(std::size_t slots) {
  KVLANE_ASSIGN(HostBuffer buffer, HostBuffer::allocate(slots * kSlotBytes));
  return std::unique_ptr<SlotPool>(new SlotPool(std::move(buffer)));
}

SlotPool::SlotPool(HostBuffer buffer)
    : buffer_(std::move(buffer)),
      memory_(buffer_.bytes()),
      reserved_(buffer_.bytes().size() / kSlotBytes / 2) {
  for (std::size_t i = buffer_.bytes().size() / kSlotBytes; i-- > 0;)
    free_.push_back(&buffer_.bytes()[i * kSlotBytes]);
}

std::byte* SlotPool::take(std::size_t held) {
  if (free_.size() <= (held == 0 ? 0 : reserved_)) return nullptr;
  std::byte* slot = free_.back();
  free_.pop_back();
  return slot;
}

Result<SlotPool*> Staging::slot_pool(SlotUse use) {
  std::unique_ptr<SlotPool>& slot_pool = slot_pools_.at(static_cast<std::size_t>(use));
  if (!slot_pool) {
    const std::size_t slots = budget_bytes_ / 4 / kSlotBytes;
    KVLANE_ASSIGN(slot_pool, SlotPool::allocate(slots));
    slot_bytes_ += slots * kSlotBytes;
  }
  return slot_pool.get();
}

bool Staging::reserve_ring(std::size_t bytes) {
  if (ring_bytes_ + bytes > budget_bytes_ / 2) return false;
  ring_bytes_ += bytes;
  return true;
}

}  // namespace kvlane::transport
