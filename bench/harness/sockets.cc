#include "bench/harness/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/socket.h>

#include <cerrno>
#include <memory>
#include <thread>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::harness {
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

// The first of the host's addresses for which `use` succeeds.
Result<Descriptor> open_socket(const Address& address, std::string_view what, const auto& use) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const std::string subject = fmt::format("can't {} {}", what, printable(address.format()));
  if (const int code =
          getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found))
    return fail(ErrorKind::io, "{}: {}", subject, gai_strerror(code));
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> all(found, freeaddrinfo);
  Error error;
  for (; found != nullptr; found = found->ai_next) {
    Descriptor opened(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    // An accepted socket inherits these.
    const int on = 1;
    setsockopt(opened.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(opened.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (opened && use(opened.get(), *found)) return opened;
    error = errno_error(subject);
  }
  return error;
}

Result<Descriptor> listen_on(const Address& address) {
  return open_socket(address, "listen on", [](int socket, const addrinfo& at) {
    return bind(socket, at.ai_addr, at.ai_addrlen) == 0 && listen(socket, 1) == 0;
  });
}

Result<Descriptor> accept_on(const Descriptor& listener) {
  Descriptor accepted(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!accepted) return errno_error("can't accept a connection");
  return accepted;
}

}  // namespace

Result<std::array<Descriptor, 2>> connect_tcp_pair() {
  KVLANE_ASSIGN(const Descriptor listener, listen_on({"127.0.0.1", 0}));
  KVLANE_ASSIGN(const Address address, local_address(listener));
  std::array<Descriptor, 2> ends;
  KVLANE_ASSIGN(ends[0], connect_to(address));
  KVLANE_ASSIGN(ends[1], accept_on(listener));
  return ends;
}

Result<Descriptor> accept_one(const Address& address) {
  KVLANE_ASSIGN(const Descriptor listener, listen_on(address));
  return accept_on(listener);
}

Result<Descriptor> connect_to(const Address& address) {
  return open_socket(address, "connect to", [](int socket, const addrinfo& to) {
    for (int tries = 0; connect(socket, to.ai_addr, to.ai_addrlen) != 0; ++tries) {
      if (errno != ECONNREFUSED || tries == 30) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
    return true;
  });
}

Result<Address> local_address(const Descriptor& socket) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof storage;
  std::array<char, NI_MAXHOST> host{};
  if (getsockname(socket.get(), address, &length) != 0 ||
      getnameinfo(address, length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) != 0)
    return errno_error("can't tell this host's address");
  return Address{host.data(), ntohs(reinterpret_cast<sockaddr_in*>(address)->sin_port)};
}

Result<> send_text(const Descriptor& socket, std::string_view text) {
  const auto length = static_cast<std::uint32_t>(text.size());
  std::string framed(reinterpret_cast<const char*>(&length), sizeof length);
  return send_all(socket, std::as_bytes(std::span(framed += text)));
}

Result<std::string> receive_text(const Descriptor& socket) {
  std::uint32_t length = 0;
  KVLANE_TRY(receive_all(socket, std::as_writable_bytes(std::span(&length, 1))));
  if (length > 1 << 16) return fail(ErrorKind::corrupt, "the other end is not `kvlane bench`");
  std::string text(length, '\0');
  KVLANE_TRY(receive_all(socket, std::as_writable_bytes(std::span(text))));
  return text;
}

Result<> send_all(const Descriptor& socket, std::span<const std::byte> bytes, bool spin) {
  return move_all(::send, socket, bytes, spin);
}

Result<> receive_all(const Descriptor& socket, std::span<std::byte> bytes, bool spin) {
  return move_all(::recv, socket, bytes, spin);
}

}  // namespace kvlane::harness
