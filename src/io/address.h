#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "kvlane/result.h"

namespace kvlane {

// HOST:PORT, with an IPv6 host in brackets.
struct Address {
  // Without `default_port`, the text must state one.
  static Result<Address> parse(std::string_view text,
                               std::optional<std::uint16_t> default_port = {});
  [[nodiscard]] std::string format() const;
  // By its text alone: looking a name up would already tell its owner of us.
  [[nodiscard]] bool is_loopback() const;

  std::string host;
  std::uint16_t port = 0;
};

// IP/BITS, such as 10.0.0.0/16 or fd00::/64.
class Network {
 public:
  static Result<Network> parse(std::string_view text);
  // A name is in none, since looking it up would tell its owner of us.
  [[nodiscard]] bool contains(const Address& address) const;

 private:
  std::size_t ip_bits_ = 0;
  std::string prefix_;  // A digit for each bit.
};

}  // namespace kvlane
