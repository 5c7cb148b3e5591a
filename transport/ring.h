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
inline constexpr std::size_t kRingBytes = kRingSlots * kSlotBytes;

class Ring {
 public:
  static Result<std::unique_ptr<Ring>> allocate(Staging& staging) {
    if (!staging.reserve_ring(kRingBytes))
      return fail(ErrorKind::exhausted, "all rings are in use; a larger staging_bytes gives more");
    std::unique_ptr<Ring> ring(new Ring(staging));
    KVLANE_ASSIGN(ring->memory_, SharedBuffer::allocate(kRingBytes));
    return ring;
  }
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() { staging_.release_ring(kRingBytes); }

  [[nodiscard]] const SharedBuffer& memory() const { return memory_; }

 private:
  explicit Ring(Staging& staging) : staging_(staging) {}

  Staging& staging_;
  SharedBuffer memory_;
};

inline std::size_t window_slots(bool ring) { return ring ? kRingSlots : kWindowSlots; }

inline void log_no_ring(const Error& error) {
  log(LogLevel::warning, "a peer on this host takes a slower path than shared memory: {}",
      error.message);
}

}  // namespace kvlane::transport
