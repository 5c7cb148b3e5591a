#include "transport/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <array>
#include <memory>
#include <string_view>

#include "core/descriptor.h"

namespace kvlane::transport {
namespace {

constexpr unsigned kLowerUp = 1 << 16;  // IFF_LOWER_UP, which follows the carrier at once.

// Reserved for documentation, so only the default route leads there.
constexpr const char* kFarAway = "203.0.113.1";

auto list_interfaces() {
  ifaddrs* first = nullptr;
  getifaddrs(&first);
  return std::unique_ptr<ifaddrs, decltype(&freeifaddrs)>(first, freeifaddrs);
}

// Connecting a datagram socket only consults the routes, and sends nothing.
std::string source_for(const addrinfo& destination) {
  const Descriptor probe(socket(destination.ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage source{};
  socklen_t bytes = sizeof source;
  if (connect(probe.get(), destination.ai_addr, destination.ai_addrlen) == 0)
    getsockname(probe.get(), reinterpret_cast<sockaddr*>(&source), &bytes);
  return numeric_address(reinterpret_cast<sockaddr*>(&source));
}

Home home_at(const std::string& address) {
  const auto all = list_interfaces();
  for (const ifaddrs* one = all.get(); one != nullptr && !address.empty(); one = one->ifa_next) {
    if (numeric_address(one->ifa_addr) != address) continue;
    // Routing may announce an address that lies on lo, where no peer's link would arrive.
    if ((one->ifa_flags & IFF_LOOPBACK) != 0 && !is_loopback(address)) return {};
    const std::string_view label = one->ifa_name;
    return {std::string(label.substr(0, label.find(':'))), address};
  }
  return {};
}

}  // namespace

std::string numeric_address(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  if (address != nullptr && (address->sa_family == AF_INET || address->sa_family == AF_INET6))
    getnameinfo(address, sizeof(sockaddr_in6), text.data(), text.size(), nullptr, 0,
                NI_NUMERICHOST);
  return text.data();
}

bool is_loopback(std::string_view address) {
  return address.starts_with("127.") || address == "::1";
}

Home find_home(const std::string& host) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_DGRAM;
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), "9", &hints, &first) != 0) return {};
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> found(first, freeaddrinfo);
  // As the control port does, it prefers IPv4.
  const addrinfo* best = first;
  for (const addrinfo* one = first; one != nullptr; one = one->ai_next) {
    if (one->ai_family == AF_INET && best->ai_family != AF_INET) best = one;
  }
  const std::string address = numeric_address(best->ai_addr);
  // Debian gives a host's own name a loopback address, which is not what peers get for that name.
  if (address != host && host != "localhost" && is_loopback(address)) return find_home(kFarAway);
  const Home own = home_at(address);
  return own.interface.empty() ? home_at(source_for(*best)) : own;
}

std::string address_of_interface(const std::string& name) {
  const auto all = list_interfaces();
  for (const ifaddrs* one = all.get(); one != nullptr; one = one->ifa_next) {
    if (one->ifa_name == name && one->ifa_addr != nullptr && one->ifa_addr->sa_family == AF_INET)
      return numeric_address(one->ifa_addr);
  }
  return "";
}

std::optional<bool> interface_is_up(const std::string& name) {
  constexpr unsigned kUp = IFF_UP | IFF_RUNNING | kLowerUp;
  const auto all = list_interfaces();
  for (const ifaddrs* one = all.get(); one != nullptr; one = one->ifa_next) {
    if (one->ifa_name == name) return (one->ifa_flags & kUp) == kUp;
  }
  return std::nullopt;
}

}  // namespace kvlane::transport
