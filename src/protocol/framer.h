// Messages to and from the bytes of one connection: each is a 32-bit little-endian length and that
// much JSON. Until a handshake is done, none passes in either direction.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "protocol/handshake.h"
#include "protocol/message.h"

namespace kvlane::protocol {

inline constexpr std::size_t kMaxMessageBytes = std::size_t{4} << 20;
// So that a stranger can't make us hold or parse much.
inline constexpr std::size_t kMaxHandshakeBytes = 1024;

class Framer {
 public:
  explicit Framer(std::optional<Handshake> handshake);

  // The peer has proved the secret, or needn't.
  [[nodiscard]] bool trusted() const { return !handshake_; }

  void send(const Message& message);
  // The one message that a stranger may have.
  void turn_away(const Error& error);
  [[nodiscard]] std::string take_output() { return std::exchange(output_, {}); }
  [[nodiscard]] std::size_t waiting_bytes() const { return output_.size() + held_.size(); }

  void receive(std::string_view bytes);
  // The next whole message, if there is one. After an error it must not be called again.
  Result<std::optional<Message>> next();

 private:
  Result<std::optional<Message>> next_frame();

  std::optional<Handshake> handshake_;
  std::string held_;  // For once the peer is trusted.
  std::string output_;
  std::string input_;
  std::size_t consumed_ = 0;
};

}  // namespace kvlane::protocol
