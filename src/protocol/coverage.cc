#include "protocol/coverage.h"

#include <algorithm>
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

std::vector<PayloadRange> Coverage::ranges() const {
  std::vector<PayloadRange> all;
  all.reserve(ranges_.size());
  for (const auto& [begin, end] : ranges_) all.push_back({begin, end - begin});
  return all;
}

PayloadRange cut_front(std::deque<PayloadRange>& queue, const Payload& payload,
                       std::int64_t max_bytes) {
  PayloadRange& rest = queue.front();
  const PayloadRange range{
      rest.offset, payload.align(rest.offset + std::min(rest.bytes, max_bytes)) - rest.offset};
  rest = {rest.offset + range.bytes, rest.bytes - range.bytes};
  if (rest.bytes == 0) queue.pop_front();
  return range;
}

}  // namespace kvlane::protocol
