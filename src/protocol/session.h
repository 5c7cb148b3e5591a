// Makes one stream of messages out of all the connections with a peer. Each side counts what it
// receives and keeps what it has sent, so that a new connection goes on where the last one broke.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>

#include "protocol/message.h"

namespace kvlane::protocol {

// Enough for several messages of each request that may be in flight.
inline constexpr std::size_t kMaxUnacknowledgedBytes = std::size_t{256} << 20;

class Session {
 public:
  // The others concern only the connection that they are sent on.
  static bool is_numbered(const Message& message);

  void sent(const Message& message);
  [[nodiscard]] Result<> check_room() const;
  // The peer has received that many. Fails unless it can have.
  Result<> acknowledge(std::int64_t count);
  [[nodiscard]] const std::deque<Message>& unacknowledged() const { return unacknowledged_; }

  // Returns whether it is time to tell the peer, so that it needn't keep many.
  bool count_received() { return ++received_ % 64 == 0; }
  [[nodiscard]] std::int64_t received() const { return received_; }

 private:
  std::deque<Message> unacknowledged_;
  std::size_t bytes_ = 0;  // Roughly, that those take.
  std::int64_t acknowledged_ = 0;
  std::int64_t received_ = 0;
};

}  // namespace kvlane::protocol
