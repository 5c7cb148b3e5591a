// How the two ends of a connection prove the secret to each other, before either says hello.
// Decode proves it first, so a stranger who dials prefill gets nothing to guess the secret from.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "protocol/message.h"
#include "protocol/secret.h"

namespace kvlane::protocol {

// Reasons for giving up a connection, with or without a handshake.
Error only_one_has_a_secret();
Error another_agent_has_the_port();

class Handshake {
 public:
  enum class Side : std::uint8_t { decode, prefill };

  // `nonce` is random. `incarnation` is prefill's: on decode the one that it wants, or 0 for any.
  Handshake(Side side, Secret secret, Nonce nonce, Incarnation incarnation)
      : side_(side), secret_(std::move(secret)), nonce_(nonce), incarnation_(incarnation) {}

  // Sent first.
  [[nodiscard]] Challenge challenge() const { return {nonce_}; }
  // Returns the answer, if there is one. After an error the connection must be given up.
  Result<std::optional<Proof>> receive(const Message& message);
  [[nodiscard]] bool done() const { return done_; }

 private:
  [[nodiscard]] std::string statement(Side prover, Incarnation wanted) const;
  [[nodiscard]] Proof prove(Incarnation wanted) const;
  Result<std::optional<Proof>> check(const Proof& proof);

  Side side_;
  Secret secret_;
  Nonce nonce_;
  Incarnation incarnation_;
  std::optional<Nonce> peer_nonce_;
  bool done_ = false;
};

}  // namespace kvlane::protocol
