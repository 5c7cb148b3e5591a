#include "transport/ring.h"

#include <algorithm>

#include "core/error.h"
#include "core/log.h"

namespace kvlane::transport {

Result<std::unique_ptr<Ring>> Ring::allocate(Staging& staging, std::size_t slot_bytes) {
  std::unique_ptr<Ring> ring(new Ring);
  ring->address_.slots = 1;
  // With no network between the ends, half of a window keeps both busy.
  constexpr std::size_t kLongSlots = 3;
  const std::size_t longest =
      std::min(slot_bytes, staging.long_ring_bytes() / kLongSlots / kSlotBytes * kSlotBytes);
  for (const std::size_t bytes : {std::max(longest, kSlotBytes), kSlotBytes}) {
    const std::size_t slots = bytes == kSlotBytes ? kWindowSlots / 2 : kLongSlots;
    ring->budget_ = staging.reserve_ring(slots * bytes);
    if (!ring->budget_) continue;
    ring->address_ = {.slots = slots, .slot_bytes = bytes};
    break;
  }
  KVLANE_ASSIGN(ring->memory_, SharedBuffer::allocate(ring->address_.bytes()));
  ring->address_.memory = ring->memory_.address();
  return ring;
}

Result<std::unique_ptr<Ring>> Ring::map(const RingAddress& address, Gpu* gpu) {
  std::unique_ptr<Ring> ring(new Ring);
  ring->address_ = address;
  KVLANE_ASSIGN(ring->memory_, SharedBuffer::map(address.memory, address.bytes()));
  KVLANE_TRY(ring->pin(gpu, /*read_only=*/true));
  return ring;
}

Result<> Ring::commit(Gpu* gpu) {
  KVLANE_TRY(memory_.commit());
  return pin(gpu, /*read_only=*/false);
}

Result<> Ring::pin(Gpu* gpu, bool read_only) {
  if (gpu == nullptr) return {};
  KVLANE_ASSIGN(pinned_, gpu->pin(memory_.bytes(), read_only));
  return {};
}

void log_fallback(std::string_view way, const Error& error) {
  log(LogLevel::warning, "a peer on this host takes a slower path than {}: {}", way, error.message);
}

}  // namespace kvlane::transport
