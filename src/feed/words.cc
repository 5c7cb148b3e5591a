#include "feed/words.h"

#include <algorithm>

#include "core/numbers.h"
#include "core/text.h"

namespace kvlane::feed {
namespace {

constexpr std::int64_t kWordBytes = sizeof(std::int64_t);

}  // namespace

void put_text(Words& words, std::string_view text) {
  words.push_back(std::ssize(text));
  const std::size_t first = words.size();
  words.resize(first + divide_up(std::ssize(text), kWordBytes));
  std::ranges::copy(text, reinterpret_cast<char*>(words.data() + first));
}

void put_box(Words& words, const Box& box) {
  for (const Range& range : box) words.insert(words.end(), {range.first, range.count});
}

std::int64_t WordReader::number(std::int64_t least, std::int64_t most) {
  require(!rest_.empty() && rest_.front() >= least && rest_.front() <= most);
  if (!ok_) return least;
  return std::exchange(rest_, rest_.subspan(1)).front();
}

std::string WordReader::text() {
  const std::int64_t bytes = number(0, kMaxLabelBytes);
  const std::int64_t count = divide_up(bytes, kWordBytes);
  require(count <= std::ssize(rest_));
  if (!ok_ || bytes == 0) return {};
  std::string text(reinterpret_cast<const char*>(rest_.data()), bytes);
  rest_ = rest_.subspan(count);
  require(is_utf8(text));
  return text;
}

Box WordReader::box_in(const Shape& shape) {
  Box box;
  box.reserve(shape.size());
  for (const std::int64_t length : shape) {
    const std::int64_t first = number(0, length - 1);
    box.push_back({first, number(1, length - first)});
  }
  return box;
}

}  // namespace kvlane::feed
