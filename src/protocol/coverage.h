#pragma once

#include <cstdint>
#include <map>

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

 private:
  std::map<std::int64_t, std::int64_t> ranges_;  // Begin to end; no two touch.
};

}  // namespace kvlane::protocol
