// What a forked child must not inherit: a held lock, and the sockets of its parent's agents.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

namespace kvlane {

// For short work on a table that belongs to the whole process. A fork waits for it, so a child
// finds the table whole and the lock free.
[[nodiscard]] std::unique_lock<std::mutex> lock_process_tables();

// One end of a TCP connection.
struct SocketAddress {
  using Host = std::array<std::uint8_t, sizeof(in6_addr)>;

  // Nothing, unless it is of IPv4 or IPv6.
  static std::optional<SocketAddress> of(const void* address, std::size_t bytes);
  static Host mapped(const in_addr& host);

  Host host{};  // IPv4 is mapped into IPv6. Zeros stand for any.
  std::uint16_t port = 0;

  friend bool operator==(const SocketAddress&, const SocketAddress&) = default;
};

// While this or a copy of it lives, a forked child loses every TCP socket that has these ends.
// Otherwise the child would keep ports taken and connections open, with nobody behind them. Sockets
// are named by address, because UCX and libfabric don't give out their descriptors.
class ParentOnlySockets {
 public:
  ParentOnlySockets() = default;
  // An end that is left out may be any, but with neither no socket is meant.
  ParentOnlySockets(std::optional<SocketAddress> here, std::optional<SocketAddress> there);

 private:
  std::shared_ptr<const void> entry_;
};

}  // namespace kvlane
