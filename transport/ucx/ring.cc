#include "transport/ucx/ring.h"

#include <cstring>

#include "core/error.h"
#include "core/random.h"

namespace kvlane::transport::ucx {

Result<std::unique_ptr<Ring>> Ring::allocate(Context& context) {
  if (!context.reserve_ring(kRingBytes)) {
    return fail(ErrorKind::exhausted, "all rings are in use; a larger staging_bytes gives more");
  }
  std::unique_ptr<Ring> ring(new Ring(context));
  KVLANE_ASSIGN(ring->memory_, SharedBuffer::allocate(kRingBytes));
  ring->token_ = secure_random();
  std::memcpy(ring->slot(0), &ring->token_, sizeof ring->token_);
  return ring;
}

Result<SharedBuffer> map_ring(const RingAddress& address) {
  KVLANE_ASSIGN(SharedBuffer ring, SharedBuffer::map(address.segment, kRingBytes));
  // In another container, the same segment id can name other memory.
  if (std::memcmp(ring.data(), &address.token, sizeof address.token) != 0) {
    return fail(ErrorKind::io, "the mapping shows other memory than the ring");
  }
  return ring;
}

}  // namespace kvlane::transport::ucx
