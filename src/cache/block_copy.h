// One copy of blocks between any number of pairs of arrays, checked whole before it runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "cache/device_copy.h"
#include "kvlane/blocks.h"

namespace kvlane {

// Block `src[i]` goes onto block `dst[i]`. The lists must outlive the copy.
struct BlockPairs {
  static Result<BlockPairs> of(std::span<const std::int64_t> src,
                               std::span<const std::int64_t> dst);

  std::span<const std::int64_t> src;
  std::span<const std::int64_t> dst;
};

class BlockCopy {
 public:
  static Result<BlockCopy> create(const BlockCopyOptions& options);

  Result<> add(const View& src, const View& dst, BlockPairs blocks);
  // The first pair, in the order of `add`, that would write other values over an earlier one's.
  [[nodiscard]] std::optional<std::size_t> find_second_write() const;
  Result<> run() const;

 private:
  // An array as block 0 and the step to the next.
  struct Blocked {
    static Result<Blocked> of(const View& view, int block_axis,
                              std::span<const std::int64_t> indices);
    [[nodiscard]] Extent extent(std::int64_t index) const;
    [[nodiscard]] Walk walk(std::span<const std::size_t> order) const;

    View block;
    Axis blocks;
    std::span<const std::int64_t> indices;
  };

  explicit BlockCopy(const BlockCopyOptions& options) : options_(options) {}

  Result<> check_no_overlap() const;

  BlockCopyOptions options_;
  std::vector<std::pair<Blocked, Blocked>> pairs_;
  CopySide src_;
  CopySide dst_;
  std::int64_t bytes_ = 0;
};

}  // namespace kvlane
