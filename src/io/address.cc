#include "io/address.h"

#include <arpa/inet.h>

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace kvlane {
namespace {

constexpr std::size_t kMaxHostBytes = 253;  // DNS's own limit.

bool is_host_character(char c) { return c > ' ' && c < '\x7F' && c != '/' && c != '[' && c != ']'; }

}  // namespace

Result<Address> Address::parse(std::string_view text, std::optional<std::uint16_t> default_port) {
  std::string_view host = text;
  std::optional<std::uint16_t> port = default_port;
  if (const auto colon = text.rfind(':'); colon != std::string_view::npos && !text.ends_with(']')) {
    host = text.substr(0, colon);
    port = parse_integer<std::uint16_t>(text.substr(colon + 1));
  }
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  if (!port || host.empty() || host.size() > kMaxHostBytes ||
      !std::ranges::all_of(host, is_host_character) ||
      bracketed != (host.find(':') != std::string_view::npos)) {
    return invalid("{} is not an address such as 127.0.0.1:7100 or [::1]:7100", quote(text));
  }
  return Address{std::string(host), *port};
}

bool Address::is_loopback() const {
  in_addr v4{};
  in6_addr v6{};
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  if (inet_pton(AF_INET6, host.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return host == "localhost";
}

std::string Address::format() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

}  // namespace kvlane
