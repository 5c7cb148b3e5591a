#include "protocol/session.h"

#include "core/error.h"

namespace kvlane::protocol {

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
  for (; acknowledged_ < count; ++acknowledged_) unacknowledged_.pop_front();
  return {};
}

}  // namespace kvlane::protocol
