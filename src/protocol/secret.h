// The secret that peers share. It can only sign, so no log line or message can hold it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "kvlane/result.h"

namespace kvlane::protocol {

class Secret {
 public:
  static constexpr std::size_t kSignatureBytes = 32;

  Secret() = default;  // None.
  explicit Secret(std::string bytes) : bytes_(std::move(bytes)) {}

  explicit operator bool() const { return !bytes_.empty(); }

  // The first 128 bits of HMAC-SHA-256, in hexadecimal.
  [[nodiscard]] std::string sign(std::string_view text) const;
  // The time that it takes says nothing about the right signature.
  [[nodiscard]] bool has_signed(std::string_view text, std::string_view signature) const;

 private:
  std::string bytes_;
};

// The first 128 bits of SHA-256, as little-endian words.
std::array<std::uint64_t, 2> strong_digest(std::string_view text);

// Fails if OpenSSL is set up so that the above can't work.
Result<> check_openssl();
std::string openssl_version();

}  // namespace kvlane::protocol
