// A window of slots in shared memory, which one receiver on the same host maps.
//
// The sender owns it and the receiver only reads, so a dead or frozen receiver can spoil nothing.
// It isn't a library's memory, because UCX 1.13 crashes on a key whose memory has gone or can't be
// mapped, and libfabric has no such thing.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "memory/shared_buffer.h"
#include "transport/staging.h"
#include "transport/wire.h"

namespace kvlane::transport {

// All but `slot` is for the set-up loop.
class Ring {
 public:
  // The sender's. Once the budget is spent, it has only the one slot that a link may have of its
  // own. By then there are other links to fill the sender's waits.
  static Result<std::unique_ptr<Ring>> allocate(Staging& staging, std::size_t slot_bytes);
  // The receiver's. It is pinned if there is a GPU.
  static Result<std::unique_ptr<Ring>> map(const RingAddress& address, Gpu* gpu);

  // Takes the sender's memory, and pins it if there is a GPU.
  Result<> commit(Gpu* gpu);

  [[nodiscard]] const RingAddress& address() const { return address_; }
  [[nodiscard]] std::span<std::byte> slot(std::size_t index) const {
    return memory_.bytes().subspan(index * address_.slot_bytes, address_.slot_bytes);
  }

 private:
  Ring() = default;

  Result<> pin(Gpu* gpu, bool read_only);

  RingAddress address_;
  std::shared_ptr<void> budget_;
  SharedBuffer memory_;
  std::shared_ptr<void> pinned_;
};

// Says that a peer on this host takes a slower path than `way`.
void log_fallback(std::string_view way, const Error& error);

}  // namespace kvlane::transport
