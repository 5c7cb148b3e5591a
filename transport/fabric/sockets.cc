#include "transport/fabric/sockets.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <filesystem>

#include "core/descriptor.h"
#include "core/text.h"

namespace kvlane::transport::fabric {
namespace {

// Empty unless it is a socket with such an address.
std::string name_of(int socket, decltype(getsockname)& ask) {
  sockaddr_storage address{};
  socklen_t bytes = sizeof address;
  if (ask(socket, reinterpret_cast<sockaddr*>(&address), &bytes) != 0) return "";
  return {reinterpret_cast<const char*>(&address), bytes};
}

bool listens(int socket) {
  int yes = 0;
  socklen_t bytes = sizeof yes;
  return getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &yes, &bytes) == 0 && yes != 0;
}

bool passes(int socket, const SocketFilter& is_ours) {
  const std::string there = name_of(socket, getpeername);
  return (!there.empty() || listens(socket)) && is_ours(name_of(socket, getsockname), there);
}

}  // namespace

void cut_sockets(const SocketFilter& is_ours) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int number = parse_integer<int>(entry.path().filename().string()).value_or(-1);
    if (!passes(number, is_ours)) continue;
    // Another thread may have closed it and reused the number. A copy stays what it is.
    const Descriptor copy(fcntl(number, F_DUPFD_CLOEXEC, 0));
    if (passes(copy.get(), is_ours)) shutdown(copy.get(), SHUT_RDWR);
  }
}

}  // namespace kvlane::transport::fabric
