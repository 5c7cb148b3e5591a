// Sets and queues of a payload's ranges.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "cache/payload.h"

namespace kvlane::protocol {

// Which bytes of a payload have arrived. Its size is the number of gaps, not of chunks.
class Coverage {
 public:
  enum class Added : std::uint8_t {
    fresh,     // None of the range was covered; now all is.
    repeated,  // All of it was.
    partly,    // Some of it was, and nothing has changed.
  };

  Added add(std::int64_t begin, std::int64_t end);
  [[nodiscard]] bool empty() const { return ranges_.empty(); }
  // In ascending order.
  [[nodiscard]] std::vector<PayloadRange> ranges() const;

 private:
  std::map<std::int64_t, std::int64_t> ranges_;  // Begin to end; no two touch.
};

// Removes whole units of at most `max_bytes` from the first of `queue`, which isn't empty.
PayloadRange cut_front(std::deque<PayloadRange>& queue, const Payload& payload,
                       std::int64_t max_bytes);

}  // namespace kvlane::protocol
