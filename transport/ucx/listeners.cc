// UCX has no call that tells a worker's ports. Its packed address has them, in a form that all its
// versions must share to reach each other. For each TCP device that holds:
//
//   length | flags, family, host | checksum of "tcp" | attributes | length of the port | port
#include "transport/ucx/listeners.h"

#include <array>
#include <cstring>

namespace kvlane::transport::ucx {
namespace {

constexpr std::string_view kTcpChecksum = "\xcf\x19";
constexpr char kLoopbackFlag = 1;
// On loopback the host is the machine's id, and in a container also that of its network.
constexpr std::size_t kMachineBytes = 8;
constexpr std::size_t kNetworkBytes = 4;
// Older versions pad it.
constexpr std::array<std::size_t, 3> kLoopbackBytes{16, 12, 8};

// `before` ends with a device's address.
std::optional<SocketAddress::Host> host_in(std::string_view before, std::string_view own_address) {
  const auto host = [&](char flags, char family, std::size_t bytes) -> const char* {
    if (before.size() < bytes + 3) return nullptr;
    const std::string_view device = before.substr(before.size() - bytes - 3);
    const bool fits = (device[0] & 0x1F) == static_cast<int>(bytes + 2);
    return fits && device[1] == flags && device[2] == family ? &device[3] : nullptr;
  };
  for (const char family : {char{AF_INET}, char{AF_INET6}}) {
    for (const std::size_t bytes : kLoopbackBytes) {
      const char* id = host(kLoopbackFlag, family, bytes);
      if (id == nullptr) continue;
      const bool names_network = bytes > kMachineBytes && (id[kMachineBytes - 1] & 0x80) != 0;
      if (own_address.find({id, kMachineBytes + (names_network ? kNetworkBytes : 0)}) ==
          std::string_view::npos)
        return std::nullopt;
      return family == AF_INET ? SocketAddress::mapped({htonl(INADDR_LOOPBACK)})
                               : std::to_array(in6addr_loopback.s6_addr);
    }
  }
  if (const char* bytes = host(0, AF_INET, sizeof(in_addr))) {
    in_addr v4{};
    std::memcpy(&v4, bytes, sizeof v4);
    return SocketAddress::mapped(v4);
  }
  if (const char* bytes = host(0, AF_INET6, sizeof(in6_addr))) {
    SocketAddress::Host v6{};
    std::memcpy(v6.data(), bytes, v6.size());
    return v6;
  }
  return std::nullopt;
}

}  // namespace

std::vector<SocketAddress> listeners_of(std::string_view worker_address,
                                        std::string_view own_address) {
  std::vector<SocketAddress> found;
  if (worker_address.empty()) return found;
  const std::size_t attribute_bytes = (worker_address.front() & 0x0F) == 0 ? 16 : 8;
  for (std::size_t at = worker_address.find(kTcpChecksum); at != std::string_view::npos;
       at = worker_address.find(kTcpChecksum, at + 1)) {
    const auto host = host_in(worker_address.substr(0, at), own_address);
    const std::size_t length_at = at + kTcpChecksum.size() + attribute_bytes;
    std::uint16_t port = 0;
    if (!host || length_at + sizeof port >= worker_address.size() ||
        (worker_address[length_at] & 0x3F) != sizeof port)
      continue;
    std::memcpy(&port, &worker_address[length_at + 1], sizeof port);
    found.push_back({*host, ntohs(port)});
  }
  return found;
}

}  // namespace kvlane::transport::ucx
