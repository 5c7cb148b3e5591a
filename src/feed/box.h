// A box is a range on each axis of a tensor.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "weights/read/source.h"

namespace kvlane::feed {

using weights::Range;
using weights::Shape;
using Box = std::vector<Range>;

Box whole(const Shape& shape);
Shape shape_of(const Box& box);
std::int64_t volume(const Box& box);
std::string format_box(const Box& box);  // As "[0:4, 16:32]".

// Its count is 0 where they don't meet.
Range overlap(Range a, Range b);
Box overlap(const Box& a, const Box& b);
// Adds the boxes that make up `box` without `hole`, which lies within it.
void add_rest(Box box, const Box& hole, std::vector<Box>& rest);
// Counted from the corner of `frame`.
Box relative(Box box, const Box& frame);

// With its last two axes swapped, if `transposed`.
template <class Axes>
Axes turned(Axes axes, bool transposed) {
  if (transposed) std::swap(axes.end()[-1], axes.end()[-2]);
  return axes;
}

// Of a box that has at least two axes.
inline Range rows_of(const Box& box) { return box.end()[-2]; }
inline Range columns_of(const Box& box) { return box.back(); }
Box with_matrix(Box box, Range rows, Range columns);

}  // namespace kvlane::feed
