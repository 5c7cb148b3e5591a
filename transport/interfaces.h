// The network interfaces of this process's namespace, which /sys may not show.
#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>
#include <string_view>

namespace kvlane::transport {

// Empty unless it is an IP address.
std::string numeric_address(const sockaddr* address);
bool is_loopback(std::string_view address);

// Where in the network an agent is. Both are empty if that is unknown.
struct Home {
  std::string interface{};
  std::string address{};  // Numeric.
};

// By an address or a name of this host. One that no interface has, as behind a NAT, stands for the
// interface that packets to it would leave by.
Home find_home(const std::string& host);

// Its first of IPv4, or empty. Those of IPv6 come and go by themselves.
std::string address_of_interface(const std::string& name);
// Nothing, if there is no such interface.
std::optional<bool> interface_is_up(const std::string& name);

}  // namespace kvlane::transport
