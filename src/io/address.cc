#include "io/address.h"

#include <arpa/inet.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/text.h"

namespace kvlane {
namespace {

constexpr std::size_t kMaxHostBytes = 253;  // DNS's own limit.

bool is_host_character(char c) { return c > ' ' && c < '\x7F' && c != '/' && c != '[' && c != ']'; }

// Empty unless it is an IP address.
std::string bits_of(const std::string& host) {
  const bool is_v6 = host.find(':') != std::string::npos;
  std::array<std::uint8_t, sizeof(in6_addr)> bytes{};
  if (inet_pton(is_v6 ? AF_INET6 : AF_INET, host.c_str(), bytes.data()) != 1) return {};
  return fmt::format("{:08b}", fmt::join(bytes, "")).substr(0, is_v6 ? 128 : 32);
}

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

Result<Network> Network::parse(std::string_view text) {
  const std::size_t slash = text.find('/');
  const std::string bits = bits_of(std::string(text.substr(0, slash)));
  const auto length = parse_integer<std::size_t>(text.substr(slash + 1));
  if (bits.empty() || !length || *length > bits.size())
    return invalid("{} is not a network such as 10.0.0.0/16 or fd00::/64", quote(text));
  Network network;
  network.ip_bits_ = bits.size();
  network.prefix_ = bits.substr(0, *length);
  return network;
}

bool Network::contains(const Address& address) const {
  const std::string bits = bits_of(address.host);
  return bits.size() == ip_bits_ && bits.starts_with(prefix_);
}

}  // namespace kvlane
