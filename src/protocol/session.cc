#include "protocol/session.h"

#include <span>

#include "core/error.h"

namespace kvlane::protocol {

namespace {

std::size_t bytes_of(const Message& message) {
  std::size_t bytes = sizeof message;
  if (const auto* readable = std::get_if<Readable>(&message)) {
    for (const auto& table : readable->blocks) bytes += std::span(table).size_bytes();
  } else if (const auto* fetch = std::get_if<Fetch>(&message)) {
    bytes += std::span(fetch->question).size_bytes();
  } else if (const auto* offered = std::get_if<Offered>(&message)) {
    if (!offered->scales.empty()) bytes += encode(message).size();
  } else if (std::holds_alternative<LinkAddress>(message)) {
    bytes += encode(message).size();
  }
  return bytes;
}

}  // namespace

void Session::sent(const Message& message) {
  bytes_ += bytes_of(unacknowledged_.emplace_back(message));
}

Result<> Session::check_room() const {
  if (bytes_ <= kMaxUnacknowledgedBytes) return {};
  return fail(ErrorKind::exhausted, "it has left more than {} bytes of messages unacknowledged",
              kMaxUnacknowledgedBytes);
}

bool Session::is_numbered(const Message& message) {
  return !std::holds_alternative<Hello>(message) && !std::holds_alternative<Heartbeat>(message) &&
         !std::holds_alternative<Goodbye>(message);
}

Result<> Session::acknowledge(std::int64_t count) {
  const std::int64_t sent = acknowledged_ + std::ssize(unacknowledged_);
  if (count < acknowledged_ || count > sent) {
    return fail(ErrorKind::corrupt, "it has counted {} messages, after {} and of {}", count,
                acknowledged_, sent);
  }
  for (; acknowledged_ < count; ++acknowledged_, unacknowledged_.pop_front())
    bytes_ -= bytes_of(unacknowledged_.front());
  return {};
}

}  // namespace kvlane::protocol
