#include "core/fork.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>

#include "core/descriptor.h"
#include "core/text.h"

namespace kvlane {
namespace {

struct Ends {
  std::optional<SocketAddress> here;
  std::optional<SocketAddress> there;
};
// By the port here, or without one by the port there.
using Table = std::multimap<std::uint16_t, Ends>;

constinit std::mutex tables_mutex;
// Never destroyed. A child leaves its parent's behind, and begins its own.
constinit Table* current_table = nullptr;

bool matches(const std::optional<SocketAddress>& wanted,
             const std::optional<SocketAddress>& found) {
  return !wanted || (found && wanted->port == found->port &&
                     (wanted->host == SocketAddress::Host() || wanted->host == found->host));
}

bool is_parents(int socket, const Table& table) {
  int protocol = 0;
  socklen_t bytes = sizeof protocol;
  if (getsockopt(socket, SOL_SOCKET, SO_PROTOCOL, &protocol, &bytes) != 0 ||
      protocol != IPPROTO_TCP)
    return false;
  sockaddr_in6 name{};
  bytes = sizeof name;
  Ends ends;
  if (getsockname(socket, reinterpret_cast<sockaddr*>(&name), &bytes) == 0)
    ends.here = SocketAddress::of(&name, bytes);
  // Unlike getpeername, this answers while the socket is still connecting.
  if (getsockopt(socket, SOL_SOCKET, SO_PEERNAME, &name, &bytes) == 0)
    ends.there = SocketAddress::of(&name, bytes);
  return std::ranges::any_of(std::array{ends.here, ends.there}, [&](const auto& end) {
    const auto [first, last] = table.equal_range(end ? end->port : 0);
    return std::any_of(first, last, [&](const auto& entry) {
      return matches(entry.second.here, ends.here) && matches(entry.second.there, ends.there);
    });
  });
}

// The number stays taken, since a library that still knows it may close it at exit.
void drop_if_parents(int descriptor, const Table& table) {
  if (!is_parents(descriptor, table)) return;
  const Descriptor filler(open("/dev/null", O_RDWR | O_CLOEXEC));
  if (!filler || dup3(filler.get(), descriptor, O_CLOEXEC) < 0) close(descriptor);
}

void drop_parents_sockets(const Table& table) {
  if (DIR* folder = opendir("/proc/self/fd")) {
    while (const dirent* entry = readdir(folder))
      drop_if_parents(parse_integer<int>(entry->d_name).value_or(-1), table);
    closedir(folder);
  } else if (rlimit limit{}; errno == EMFILE && getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    for (rlim_t each = 0; each < limit.rlim_cur; ++each)
      drop_if_parents(static_cast<int>(each), table);
  }
}

[[gnu::constructor]] void watch_fork() {
  pthread_atfork([] { tables_mutex.lock(); }, [] { tables_mutex.unlock(); },
                 [] {
                   const Table* table = std::exchange(current_table, nullptr);
                   tables_mutex.unlock();
                   if (table != nullptr && !table->empty()) drop_parents_sockets(*table);
                 });
}

}  // namespace

std::unique_lock<std::mutex> lock_process_tables() { return std::unique_lock(tables_mutex); }

SocketAddress::Host SocketAddress::mapped(const in_addr& host) {
  Host bytes{};
  if (host.s_addr == INADDR_ANY) return bytes;
  bytes[10] = bytes[11] = 0xFF;
  std::memcpy(&bytes[12], &host, sizeof host);
  return bytes;
}

std::optional<SocketAddress> SocketAddress::of(const void* address, std::size_t bytes) {
  sockaddr_in v4{};
  sockaddr_in6 v6{};
  if (bytes < sizeof v4) return std::nullopt;
  std::memcpy(&v4, address, sizeof v4);
  if (v4.sin_family == AF_INET) return SocketAddress{mapped(v4.sin_addr), ntohs(v4.sin_port)};
  if (v4.sin_family != AF_INET6 || bytes < sizeof v6) return std::nullopt;
  std::memcpy(&v6, address, sizeof v6);
  return SocketAddress{std::to_array(v6.sin6_addr.s6_addr), ntohs(v6.sin6_port)};
}

ParentOnlySockets::ParentOnlySockets(std::optional<SocketAddress> here,
                                     std::optional<SocketAddress> there) {
  const std::uint16_t port = here.value_or(there.value_or(SocketAddress())).port;
  if (port == 0) return;
  auto lock = lock_process_tables();
  if (current_table == nullptr) current_table = new Table;
  Table* table = current_table;
  const auto entry = table->emplace(port, Ends{here, there});
  lock.unlock();
  entry_.reset(table, [entry](Table* from) {
    const auto held = lock_process_tables();
    from->erase(entry);
  });
}

}  // namespace kvlane
