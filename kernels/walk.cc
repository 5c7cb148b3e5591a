#include "kernels/walk.h"

#include <ranges>

#include "core/error.h"

namespace kvlane {

Tile Tile::of(std::span<const Axis> axes, std::int64_t element_bytes) {
  KVLANE_ASSERT(axes.size() <= kMaxRank);
  Tile tile{.run_bytes = element_bytes, .bytes = element_bytes};
  for (const Axis& axis : std::views::reverse(axes)) {
    if (axis.count == 1) continue;
    tile.bytes *= axis.count;
    Axis* inner = tile.depth == 0 ? nullptr : &tile.loops[tile.depth - 1];
    if (inner == nullptr && axis.stride_bytes == tile.run_bytes) {
      tile.run_bytes *= axis.count;
    } else if (inner != nullptr && axis.stride_bytes == inner->count * inner->stride_bytes) {
      inner->count *= axis.count;
    } else {
      tile.loops[tile.depth++] = axis;
    }
  }
  return tile;
}

Walk Walk::flat(std::span<const std::byte> bytes) {
  static constexpr std::int64_t kOnlyBlock = 0;
  return {.base = const_cast<std::byte*>(bytes.data()),
          .blocks = &kOnlyBlock,
          .tiles = 1,
          .tile = Tile::of({}, std::ssize(bytes))};
}

Cursor::Cursor(std::span<const Walk> walks, std::int64_t offset)
    : walk_(walks.data()), end_(walks.data() + walks.size()) {
  seek(offset);
}

void Cursor::seek(std::int64_t offset) {
  for (; walk_ != end_ && offset >= walk_->bytes(); ++walk_) offset -= walk_->bytes();
  if (walk_ == end_) return;

  const Tile& tile = walk_->tile;
  const std::int64_t tiles_passed = offset / tile.bytes;
  tiles_left_ = walk_->tiles - tiles_passed;
  block_ = (walk_->first_tile + tiles_passed) / walk_->tiles_per_block;
  tile_in_block_ = (walk_->first_tile + tiles_passed) % walk_->tiles_per_block;
  enter_tile();

  run_bytes_ = tile.run_bytes;
  consumed_ = offset % tile.run_bytes;
  std::int64_t runs_passed = offset % tile.bytes / tile.run_bytes;
  for (std::size_t i = 0; i < tile.depth; ++i) {
    counters_[i] = runs_passed % tile.loops[i].count;
    runs_passed /= tile.loops[i].count;
    run_ += counters_[i] * tile.loops[i].stride_bytes;
  }
}

void Cursor::next_tile() {
  if (--tiles_left_ == 0) {
    ++walk_;
    seek(0);
    return;
  }
  if (++tile_in_block_ == walk_->tiles_per_block) {
    tile_in_block_ = 0;
    ++block_;
  }
  enter_tile();
}

void Cursor::enter_tile() {
  run_ = walk_->base + (walk_->blocks[block_] * walk_->block_stride_bytes +
                        tile_in_block_ * walk_->tile_stride_bytes);
}

}  // namespace kvlane
