#include "transport/ucx/wire.h"

#include <cstring>

#include "core/error.h"

namespace kvlane::transport::ucx {
namespace {

// The worker's address and the ring's key follow. Later versions may append to them.
struct Prefix {
  std::uint32_t worker_bytes;
  std::uint32_t key_bytes;
  std::uint64_t ring_address;
  std::uint64_t ring_token;
};
static_assert(sizeof(Prefix) == 24);

}  // namespace

Result<LinkAddress> LinkAddress::decode(std::string_view bytes) {
  Prefix prefix{};
  if (bytes.size() >= sizeof prefix) {
    std::memcpy(&prefix, bytes.data(), sizeof prefix);
    bytes.remove_prefix(sizeof prefix);
  }
  if (prefix.worker_bytes == 0 ||
      std::size_t{prefix.worker_bytes} + prefix.key_bytes > bytes.size()) {
    return fail(ErrorKind::corrupt, "the peer's UCX address is malformed");
  }
  return LinkAddress{
      .worker = std::string(bytes.substr(0, prefix.worker_bytes)),
      .ring = {.address = prefix.ring_address,
               .token = prefix.ring_token,
               .key = std::string(bytes.substr(prefix.worker_bytes, prefix.key_bytes))}};
}

std::string LinkAddress::encode() const {
  const Prefix prefix{.worker_bytes = static_cast<std::uint32_t>(worker.size()),
                      .key_bytes = static_cast<std::uint32_t>(ring.key.size()),
                      .ring_address = ring.address,
                      .ring_token = ring.token};
  return std::string(reinterpret_cast<const char*>(&prefix), sizeof prefix) + worker + ring.key;
}

}  // namespace kvlane::transport::ucx
