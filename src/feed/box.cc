#include "feed/box.h"

#include <algorithm>

#include <fmt/core.h>

namespace kvlane::feed {

Box whole(const Shape& shape) {
  Box box(shape.size());
  std::ranges::transform(shape, box.begin(), [](std::int64_t count) { return Range{0, count}; });
  return box;
}

Shape shape_of(const Box& box) {
  Shape shape(box.size());
  std::ranges::transform(box, shape.begin(), &Range::count);
  return shape;
}

std::int64_t volume(const Box& box) {
  std::int64_t elements = 1;
  for (const Range& range : box) elements *= range.count;
  return elements;
}

std::string format_box(const Box& box) {
  std::string text;
  for (const Range& range : box)
    text += fmt::format("{}{}:{}", text.empty() ? "" : ", ", range.first, range.end());
  return fmt::format("[{}]", text);
}

Range overlap(Range a, Range b) {
  const std::int64_t first = std::max(a.first, b.first);
  return {first, std::max<std::int64_t>(0, std::min(a.end(), b.end()) - first)};
}

Box overlap(const Box& a, const Box& b) {
  Box both(a.size());
  for (std::size_t axis = 0; axis < a.size(); ++axis) both[axis] = overlap(a[axis], b[axis]);
  return both;
}

void add_rest(Box box, const Box& hole, std::vector<Box>& rest) {
  for (std::size_t axis = 0; axis < box.size(); ++axis) {
    const Range all = box[axis];
    for (const Range side : {Range{all.first, hole[axis].first - all.first},
                             Range{hole[axis].end(), all.end() - hole[axis].end()}}) {
      if (side.count != 0) rest.emplace_back(box)[axis] = side;
    }
    box[axis] = hole[axis];
  }
}

Box relative(Box box, const Box& frame) {
  for (std::size_t axis = 0; axis < box.size(); ++axis) box[axis].first -= frame[axis].first;
  return box;
}

Box with_matrix(Box box, Range rows, Range columns) {
  box.end()[-2] = rows;
  box.back() = columns;
  return box;
}

}  // namespace kvlane::feed
