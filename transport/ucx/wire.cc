#include "transport/ucx/wire.h"

#include <cstring>

#include "core/error.h"

namespace kvlane::transport::ucx {
namespace {

// The worker's address and the ring's key follow. Later versions may append to them.
struct Prefix {
  std::uint32_t worker_bytes = 0;
  std::uint32_t key_bytes = 0;
  std::uint64_t ring_address = 0;
  std::uint64_t ring_token = 0;
  Settings settings{};
  std::uint32_t unused = 0;
};
static_assert(sizeof(Prefix) == 40);

// A worker address starts with its format's number, and UCX aborts on one that it doesn't know.
bool has_known_format(std::string_view worker) { return (worker.front() & 0x0F) <= 1; }

}  // namespace

Result<LinkAddress> LinkAddress::decode(std::string_view bytes) {
  Prefix prefix{};
  if (bytes.size() >= sizeof prefix) {
    std::memcpy(&prefix, bytes.data(), sizeof prefix);
    bytes.remove_prefix(sizeof prefix);
  }
  if (prefix.worker_bytes == 0 ||
      std::size_t{prefix.worker_bytes} + prefix.key_bytes > bytes.size() ||
      !has_known_format(bytes)) {
    return fail(ErrorKind::corrupt, "the peer's UCX address is malformed");
  }
  return LinkAddress{
      .settings = prefix.settings,
      .worker = std::string(bytes.substr(0, prefix.worker_bytes)),
      .ring = {.address = prefix.ring_address,
               .token = prefix.ring_token,
               .key = std::string(bytes.substr(prefix.worker_bytes, prefix.key_bytes))}};
}

std::string LinkAddress::encode() const {
  const Prefix prefix{.worker_bytes = static_cast<std::uint32_t>(worker.size()),
                      .key_bytes = static_cast<std::uint32_t>(ring.key.size()),
                      .ring_address = ring.address,
                      .ring_token = ring.token,
                      .settings = settings};
  return std::string(reinterpret_cast<const char*>(&prefix), sizeof prefix) + worker + ring.key;
}

}  // namespace kvlane::transport::ucx
