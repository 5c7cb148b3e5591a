// A window of slots in shared memory, which one receiver on the same host maps.
//
// The sender owns it and the receiver only reads, so a dead or frozen receiver can spoil nothing.
// It isn't a library's memory, because UCX 1.13 crashes on a key whose memory has gone or can't be
// mapped, and libfabric has no such thing.
#pragma once

#include <cstddef>
#include <memory>

#include "core/error.h"
#include "core/log.h"
#include "memory/shared_buffer.h"
#include "transport/staging.h"

namespace kvlane::transport {

// With no network between the ends, half of the window keeps both busy.
inline constexpr std::size_t kRingSlots = kWindowSlots / 2;

class Ring {
 public:
  // Once the budget is spent, it has only the one slot that a link may have of its own. By then
  // there are other links to fill the sender's waits.
  static Result<std::unique_ptr<Ring>> allocate(Staging& staging) {
    std::unique_ptr<Ring> ring(new Ring(staging));
    KVLANE_ASSIGN(ring->memory_, SharedBuffer::allocate(ring->slots() * kSlotBytes));
    KVLANE_TRY(ring->memory_.commit());
    return ring;
  }
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() {
    if (budgeted_) staging_.release_ring(kRingSlots * kSlotBytes);
  }

  [[nodiscard]] std::size_t slots() const { return budgeted_ ? kRingSlots : 1; }
  [[nodiscard]] const SharedBuffer& memory() const { return memory_; }

 private:
  explicit Ring(Staging& staging)
      : staging_(staging), budgeted_(staging.reserve_ring(kRingSlots * kSlotBytes)) {}

  Staging& staging_;
  bool budgeted_;
  SharedBuffer memory_;
};

inline void log_no_ring(const Error& error) {
  log(LogLevel::warning, "a peer on this host takes a slower path than shared memory: {}",
      error.message);
}

}  // namespace kvlane::transport
