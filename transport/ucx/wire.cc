#include "transport/ucx/wire.h"

#include <cstring>

#include "core/error.h"

namespace kvlane::transport::ucx {
namespace {

// The worker's address follows. Later versions may append to that.
struct Prefix {
  std::uint32_t worker_bytes = 0;
  std::int32_t ring_segment = -1;
  std::uint64_t ring_token = 0;
  Settings settings{};
  std::uint32_t unused = 0;
};
static_assert(sizeof(Prefix) == 32);

// A worker address starts with its format's number, and UCX aborts on one that it doesn't know.
bool has_known_format(std::string_view worker) { return (worker.front() & 0x0F) <= 1; }

}  // namespace

Result<LinkAddress> LinkAddress::decode(std::string_view bytes) {
  Prefix prefix{};
  if (bytes.size() >= sizeof prefix) {
    std::memcpy(&prefix, bytes.data(), sizeof prefix);
    bytes.remove_prefix(sizeof prefix);
  }
  if (prefix.worker_bytes == 0 || prefix.worker_bytes > bytes.size() || !has_known_format(bytes)) {
    return fail(ErrorKind::corrupt, "the peer's UCX address is malformed");
  }
  return LinkAddress{.settings = prefix.settings,
                     .worker = std::string(bytes.substr(0, prefix.worker_bytes)),
                     .ring = {prefix.ring_segment, prefix.ring_token}};
}

std::string LinkAddress::encode() const {
  const Prefix prefix{.worker_bytes = static_cast<std::uint32_t>(worker.size()),
                      .ring_segment = ring.segment,
                      .ring_token = ring.token,
                      .settings = settings};
  return std::string(reinterpret_cast<const char*>(&prefix), sizeof prefix) + worker;
}

}  // namespace kvlane::transport::ucx
