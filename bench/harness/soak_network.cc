#include "bench/harness/soak_network.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <vector>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::harness {
namespace {

Descriptor own_network() { return Descriptor(open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC)); }

bool is_tcp_connection(int socket) {
  sockaddr_storage peer{};
  socklen_t bytes = sizeof peer;
  return getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &bytes) == 0 &&
         peer.ss_family == AF_INET;
}

}  // namespace

Result<SoakNetwork> SoakNetwork::create() {
  SoakNetwork network;
  const Descriptor outside = own_network();
  for (Descriptor& host : network.hosts_) {
    if (unshare(CLONE_NEWNET) != 0) return errno_error("can't make a network namespace");
    host = own_network();
    if (setns(outside.get(), CLONE_NEWNET) != 0) return errno_error("can't leave the namespace");
  }
  for (std::size_t i = 0; i < kCables.size(); ++i) {
    KVLANE_TRY(network.run(
        0, fmt::format("ip link add name {0} type veth peer name {0} netns /proc/{1}/fd/{2}",
                       kCables.at(i), getpid(), network.hosts_[1].get())));
    for (const std::size_t host : {0, 1}) {
      KVLANE_TRY(
          network.run(host, fmt::format("ip address add 10.0.{}.{}/24 dev {}; ip link set lo up", i,
                                        host + 1, kCables.at(i))));
      KVLANE_TRY(network.run(host, fmt::format("ip link set dev {} up", kCables.at(i))));
    }
    KVLANE_TRY(network.set_cable(0, i, /*up=*/true));
  }
  return network;
}

// UCX finds its devices in /sys, which shows those of the namespace that mounted it.
Result<> SoakNetwork::enter(std::size_t host, AgentOptions& options) const {
  if (setns(hosts_.at(host).get(), CLONE_NEWNET) != 0 || unshare(CLONE_NEWNS) != 0 ||
      mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
      mount("sysfs", "/sys", "sysfs", 0, nullptr) != 0)
    return errno_error("can't enter a network namespace");
  unsetenv("FI_TCP_IFACE");
  options.listen = fmt::format("10.0.0.{}:0", host + 1);
  options.devices = {kCables.begin() + 1, kCables.end()};
  return {};
}

Result<> SoakNetwork::set_cable(std::size_t host, std::size_t cable, bool up) const {
  const char* name = kCables.at(cable);
  KVLANE_TRY(run(host, fmt::format("ip link set dev {} {}", name, up ? "up" : "down")));
  // The kernel may take a second to say so.
  for (std::size_t end = 0; up && end < hosts_.size(); ++end) {
    KVLANE_TRY(run(
        end,
        fmt::format("until ip link show dev {} | grep -q 'state UP'; do sleep 0.01; done", name)));
  }
  return {};
}

Result<> SoakNetwork::run(std::size_t host, const std::string& script) const {
  const std::string whole = "PATH=$PATH:/usr/sbin:/sbin; " + script;
  const pid_t child = fork();
  if (child == 0) {
    if (setns(hosts_.at(host).get(), CLONE_NEWNET) == 0)
      execl("/bin/sh", "sh", "-ec", whole.c_str(), nullptr);
    _exit(1);
  }
  int status = 1;
  if (child > 0) waitpid(child, &status, 0);
  if (status == 0) return {};
  return fail(ErrorKind::io, "{} has failed", quote(script));
}

void reset_connections(int spared) {
  // All are found first, or a connection that replaces one of them might be reset too.
  std::vector<Descriptor> connections;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int number = parse_integer<int>(entry.path().filename().string()).value_or(spared);
    // Another thread may close it and reuse the number. A copy stays what it is.
    Descriptor copy(number == spared ? -1 : fcntl(number, F_DUPFD_CLOEXEC, 0));
    if (is_tcp_connection(copy.get())) connections.push_back(std::move(copy));
  }
  const sockaddr nowhere{AF_UNSPEC, {}};
  for (const Descriptor& copy : connections)
    std::ignore = connect(copy.get(), &nowhere, sizeof nowhere);
}

}  // namespace kvlane::harness
