// A window of slots in memory that UCX allocates and one receiver on the same host maps.
//
// The sender owns it and the receiver only reads, so a dead or frozen receiver can spoil nothing.
#pragma once

#include <cstddef>
#include <memory>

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

  [[nodiscard]] const RingAddress& address() const { return address_; }
  [[nodiscard]] std::byte* slot(std::size_t index) const { return data_ + index * kSlotBytes; }

 private:
  explicit Ring(Context& context) : context_(context) {}

  Context& context_;
  Registration memory_{nullptr, Unmap{}};
  std::byte* data_ = nullptr;
  RingAddress address_;
};

// The receiver's mapping. It stays valid after the sender has gone.
class MappedRing {
 public:
  static Result<MappedRing> map(ucp_ep_h endpoint, const RingAddress& address);

  [[nodiscard]] const std::byte* slot(std::size_t index) const {
    return data_ + index * kSlotBytes;
  }

 private:
  explicit MappedRing(ucp_rkey_h key) : key_(key, ucp_rkey_destroy) {}

  std::unique_ptr<ucp_rkey, decltype(&ucp_rkey_destroy)> key_;
  const std::byte* data_ = nullptr;
};

}  // namespace kvlane::transport::ucx
