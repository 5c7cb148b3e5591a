#include "protocol/coverage.h"

#include <iterator>

namespace kvlane::protocol {

Coverage::Added Coverage::add(std::int64_t begin, std::int64_t end) {
  const auto after = ranges_.upper_bound(begin);
  const auto before = after == ranges_.begin() ? ranges_.end() : std::prev(after);
  if (before != ranges_.end() && before->second > begin) {
    return before->second >= end ? Added::repeated : Added::partly;
  }
  if (after != ranges_.end()) {
    if (after->first < end) return Added::partly;
    if (after->first == end) {
      end = after->second;
      ranges_.erase(after);
    }
  }
  if (before != ranges_.end() && before->second == begin) {
    before->second = end;
  } else {
    ranges_.emplace(begin, end);
  }
  return Added::fresh;
}

}  // namespace kvlane::protocol
