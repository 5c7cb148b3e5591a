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
  KVLANE_ASSIGN(ring->memory_, context.map(nullptr, kRingBytes));

  ucp_mem_attr_t attributes{};
  attributes.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS;
  KVLANE_TRY(check(ucp_mem_query(ring->memory_.get(), &attributes), "can't find the ring"));
  ring->data_ = static_cast<std::byte*>(attributes.address);

  void* key = nullptr;
  std::size_t key_bytes = 0;
  KVLANE_TRY(check(ucp_rkey_pack(context.get(), ring->memory_.get(), &key, &key_bytes),
                   "can't make a key for the ring"));
  ring->address_ = {.address = reinterpret_cast<std::uintptr_t>(ring->data_),
                    .token = secure_random(),
                    .key = std::string(static_cast<const char*>(key), key_bytes)};
  ucp_rkey_buffer_release(key);
  std::memcpy(ring->data_, &ring->address_.token, sizeof ring->address_.token);
  return ring;
}

Result<MappedRing> MappedRing::map(ucp_ep_h endpoint, const RingAddress& address) {
  ucp_rkey_h key = nullptr;
  KVLANE_TRY(check(ucp_ep_rkey_unpack(endpoint, address.key.data(), &key), "can't open the ring"));
  MappedRing ring(key);
  void* data = nullptr;
  KVLANE_TRY(check(ucp_rkey_ptr(key, address.address, &data), "can't map the ring"));
  // In another container, the same segment id can name other memory.
  if (std::memcmp(data, &address.token, sizeof address.token) != 0) {
    return fail(ErrorKind::io, "the mapping shows other memory than the ring");
  }
  ring.data_ = static_cast<const std::byte*>(data);
  return ring;
}

}  // namespace kvlane::transport::ucx
