// A window of slots in shared memory, which one receiver on the same host maps.
//
// The sender owns it and the receiver only reads, so a dead or frozen receiver can spoil nothing.
// It isn't UCX's memory, because UCX 1.13 crashes on a key whose memory has gone or can't be
// mapped.
#pragma once

#include <cstddef>
#include <memory>

#include "memory/shared_buffer.h"
#include "transport/ucx/context.h"
#include "transport/ucx/wire.h"

namespace kvlane::transport::ucx {

// With no network between the ends, half of the window keeps both busy.
inline constexpr std::size_t kRingSlots = kWindowSlots / 2;
inline constexpr std::size_t kRingBytes = kRingSlots * kSlotBytes;

class Ring {
 public:
  static Result<std::unique_ptr<Ring>> allocate(Context& context);
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() { context_.release_ring(kRingBytes); }

  [[nodiscard]] RingAddress address() const { return {memory_.id(), token_}; }
  [[nodiscard]] std::byte* slot(std::size_t index) const {
    return memory_.data() + index * kSlotBytes;
  }

 private:
  explicit Ring(Context& context) : context_(context) {}

  Context& context_;
  SharedBuffer memory_;
  std::uint64_t token_ = 0;
};

// The receiver's mapping. It stays valid after the sender has gone.
Result<SharedBuffer> map_ring(const RingAddress& address);

}  // namespace kvlane::transport::ucx
