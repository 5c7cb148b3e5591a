// The kernels' one description of scattered memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/view.h"

namespace kvlane {

// A loop nest over runs of equal length.
struct Tile {
  // Visits elements in the order of `axes`, outermost first, with the fewest loops and the longest
  // runs that keep that order.
  static Tile of(std::span<const Axis> axes, std::int64_t element_bytes);

  std::array<Axis, kMaxRank> loops{};  // Innermost first.
  std::size_t depth = 0;
  std::int64_t run_bytes = 0;
  std::int64_t bytes = 0;
};

// An order in which to visit bytes: `tiles` equal tiles, starting with `first_tile`. Tile t is at
//   base + blocks[t / tiles_per_block] * block_stride + (t % tiles_per_block) * tile_stride.
// Any position in a walk is found by division, so threads can share one without talking.
struct Walk {
  // Contiguous bytes.
  static Walk flat(std::span<const std::byte> bytes);

  [[nodiscard]] std::int64_t bytes() const { return tiles * tile.bytes; }

  std::byte* base = nullptr;
  const std::int64_t* blocks = nullptr;
  std::int64_t block_stride_bytes = 0;
  std::int64_t tiles_per_block = 1;
  std::int64_t tile_stride_bytes = 0;
  std::int64_t first_tile = 0;
  std::int64_t tiles = 0;
  Tile tile{};
};

// Stretches of equal length. Row i is at base + i * stride, or with a table at table[i] * stride.
struct Rows {
  std::byte* base = nullptr;
  std::int64_t count = 1;
  std::int64_t stride_bytes = 0;
  const std::int64_t* table = nullptr;
};

// Steps through consecutive walks run by run. It must not be read past their end.
class Cursor {
 public:
  Cursor(std::span<const Walk> walks, std::int64_t offset);

  // The bytes from here to the end of the current run.
  [[nodiscard]] std::byte* data() const { return run_ + consumed_; }
  [[nodiscard]] std::int64_t contiguous() const { return run_bytes_ - consumed_; }
  [[nodiscard]] std::int64_t run_bytes() const { return run_bytes_; }

  // The stretches of `bytes`, which is at most contiguous(), that follow in one pattern.
  [[nodiscard]] Rows rows(std::int64_t bytes) const {
    if (contiguous() != bytes) return {data(), contiguous() / bytes, bytes};
    if (consumed_ != 0) return {data()};
    if (walk_->tile.depth != 0) {
      const Axis& loop = walk_->tile.loops[0];
      return {data(), loop.count - counters_[0], loop.stride_bytes};
    }
    if (walk_->tiles_per_block != 1) return {data()};
    return {walk_->base, tiles_left_, walk_->block_stride_bytes, walk_->blocks + block_};
  }

  // Moves on past `count` of those.
  void advance(std::int64_t bytes, std::int64_t count) {
    if (contiguous() != bytes) return advance(bytes * count);
    if (walk_->tile.depth != 0) {
      counters_[0] += count - 1;
      run_ += (count - 1) * walk_->tile.loops[0].stride_bytes;
    } else {
      tiles_left_ -= count - 1;
      block_ += count - 1;
    }
    advance(bytes);
  }

  // Moves on by at most contiguous() bytes.
  void advance(std::int64_t bytes) {
    consumed_ += bytes;
    if (consumed_ < run_bytes_) return;
    consumed_ = 0;
    for (std::size_t i = 0; i < walk_->tile.depth; ++i) {
      const Axis& loop = walk_->tile.loops[i];
      if (++counters_[i] < loop.count) {
        run_ += loop.stride_bytes;
        return;
      }
      counters_[i] = 0;
      run_ -= (loop.count - 1) * loop.stride_bytes;
    }
    next_tile();
  }

 private:
  void seek(std::int64_t offset);
  void next_tile();
  void enter_tile();

  const Walk* walk_;
  const Walk* end_;
  std::int64_t tiles_left_ = 0;
  std::int64_t block_ = 0;
  std::int64_t tile_in_block_ = 0;
  std::array<std::int64_t, kMaxRank> counters_{};
  std::byte* run_ = nullptr;
  std::int64_t run_bytes_ = 0;
  std::int64_t consumed_ = 0;
};

// Out of a walk into dense bytes, or the reverse.
enum class Direction : std::uint8_t { gather, scatter };

}  // namespace kvlane
