#include "cli/sockets.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/socket.h>

#include <cerrno>

#include "core/error.h"

namespace kvlane::cli {
namespace {

template <class Byte, class Call>
Result<> move_all(Call call, const Descriptor& socket, std::span<Byte> bytes, bool spin) {
  while (!bytes.empty()) {
    const ssize_t moved =
        call(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | (spin ? MSG_DONTWAIT : 0));
    if (moved > 0) {
      bytes = bytes.subspan(moved);
    } else if (moved < 0 && (errno == EAGAIN || errno == EINTR)) {
      sched_yield();
    } else {
      return fail(ErrorKind::peer_lost, "the other process has ended");
    }
  }
  return {};
}

}  // namespace

Result<std::array<Descriptor, 2>> connect_tcp_pair() {
  sockaddr_in loopback{};
  loopback.sin_family = AF_INET;
  loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* address = reinterpret_cast<sockaddr*>(&loopback);
  socklen_t length = sizeof loopback;

  const Descriptor listener(socket(AF_INET, SOCK_STREAM, 0));
  std::array ends{Descriptor(socket(AF_INET, SOCK_STREAM, 0)), Descriptor()};
  if (listener && ends[0] && bind(listener.get(), address, length) == 0 &&
      listen(listener.get(), 1) == 0 && getsockname(listener.get(), address, &length) == 0 &&
      connect(ends[0].get(), address, length) == 0) {
    ends[1] = Descriptor(accept(listener.get(), nullptr, nullptr));
  }
  if (!ends[1]) return errno_error("can't connect over loopback");
  const int on = 1;
  for (const Descriptor& end : ends)
    setsockopt(end.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return ends;
}

Result<> send_all(const Descriptor& socket, std::span<const std::byte> bytes, bool spin) {
  return move_all(::send, socket, bytes, spin);
}

Result<> receive_all(const Descriptor& socket, std::span<std::byte> bytes, bool spin) {
  return move_all(::recv, socket, bytes, spin);
}

}  // namespace kvlane::cli
