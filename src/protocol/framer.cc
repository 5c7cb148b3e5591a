#include "protocol/framer.h"

#include <cstdint>
#include <cstring>

#include "core/error.h"

namespace kvlane::protocol {
namespace {

void append(std::string& bytes, const Message& message) {
  const std::string text = encode(message);
  const auto length = static_cast<std::uint32_t>(text.size());
  bytes.append(reinterpret_cast<const char*>(&length), sizeof length).append(text);
}

}  // namespace

Framer::Framer(std::optional<Handshake> handshake) : handshake_(std::move(handshake)) {
  if (handshake_) append(output_, handshake_->challenge());
}

void Framer::send(const Message& message) { append(trusted() ? output_ : held_, message); }

void Framer::turn_away(const Error& error) { append(output_, Goodbye{error}); }

void Framer::receive(std::string_view bytes) {
  input_.erase(0, std::exchange(consumed_, 0));
  input_ += bytes;
}

Result<std::optional<Message>> Framer::next_frame() {
  const std::string_view rest = std::string_view(input_).substr(consumed_);
  std::uint32_t length = 0;
  if (rest.size() < sizeof length) return std::nullopt;
  std::memcpy(&length, rest.data(), sizeof length);
  if (length > kMaxMessageBytes) {
    return fail(ErrorKind::corrupt,
                "a message of {} bytes is over the limit of {}; is this a kvlane agent?", length,
                kMaxMessageBytes);
  }
  if (!trusted() && length > kMaxHandshakeBytes) return only_one_has_a_secret();  // Its hello.
  if (rest.size() < sizeof length + length) return std::nullopt;
  consumed_ += sizeof length + length;
  KVLANE_ASSIGN(Message message, decode(rest.substr(sizeof length, length)));
  return std::optional(std::move(message));
}

Result<std::optional<Message>> Framer::next() {
  while (!trusted()) {
    KVLANE_ASSIGN(const auto message, next_frame());
    if (!message) return std::nullopt;
    KVLANE_ASSIGN(const auto answer, handshake_->receive(*message));
    if (answer) append(output_, *answer);
    if (!handshake_->done()) continue;
    handshake_.reset();
    output_ += std::exchange(held_, {});
  }
  return next_frame();
}

}  // namespace kvlane::protocol
