#include "transport/slot_pool.h"

#include "transport/transport.h"

namespace kvlane::transport {

SlotPool::SlotPool(std::span<std::byte> memory) : reserved_(memory.size() / kSlotBytes / 2) {
  for (std::size_t i = memory.size() / kSlotBytes; i-- > 0;) {
    free_.push_back(&memory[i * kSlotBytes]);
  }
}

std::byte* SlotPool::take(std::size_t held) {
  if (free_.size() <= (held == 0 ? 0 : reserved_)) return nullptr;
  std::byte* slot = free_.back();
  free_.pop_back();
  return slot;
}

void SlotPool::give_back(std::byte* slot) { free_.push_back(slot); }

}  // namespace kvlane::transport
