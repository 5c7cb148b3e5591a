// What a reader wants of one tensor, and the cuts that it takes to get that.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "feed/array.h"
#include "feed/catalog.h"
#include "feed/cut.h"

namespace kvlane::feed {

struct Need {
  // The cells that the box touches, as yet with zeros. It counts rows from the matrix's first.
  [[nodiscard]] weights::Scales make_grid() const;
  [[nodiscard]] bool has_cells() const { return scheme || stored_cell; }

  const Tensor* tensor = nullptr;
  bool transposed = false;  // The tensor's last two axes are swapped, before all that follows.
  Box box{};
  Array to{};           // It has the box's last axes, and the dtype that is wanted.
  bool checked = true;  // Values must be finite, and fit that dtype.

  bool is_previous = false;  // The array is thought to hold the offers' previous version.

  // With either of the next two, the box lies in one matrix, which is these rows of the tensor.
  Range rows{};
  std::optional<weights::Scheme> scheme{};      // To quantize by.
  std::optional<weights::Block> stored_cell{};  // Of the stored scales, from the box's corner on.

  // On the reader's thread, once all of the box is written and verified.
  std::function<Result<>(const weights::Scales&)> done{};
};

// A cut as the reader sees it. Its boxes still count from the tensor's corner, and it has no slice.
using TakeCut = std::function<void(const Tensor::Piece& piece, Cut cut)>;

// No answer is longer than about `most_bytes`. `maxima` cuts must be answered before `by_given`
// ones are asked.
void plan_cuts(const Need& need, std::int64_t most_bytes, const TakeCut& take);

// Visits boxes of at most `most` elements that make up `box`. The first `single` axes have
// length 1.
void chop(const Box& box, std::int64_t most, std::size_t single,
          const std::function<void(const Box&)>& visit);

}  // namespace kvlane::feed
