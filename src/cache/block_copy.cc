#include "cache/block_copy.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <tuple>
#include <utility>

#include "cache/block_table.h"
#include "core/error.h"
#include "core/overlap.h"
#include "core/thread_pool.h"
#include "device/after.h"
#include "kernels/copy.h"

namespace kvlane {
namespace {

// One thread's turn: long enough to pay for waking it, short enough to even out the threads.
constexpr std::int64_t kTaskBytes = std::int64_t{1} << 20;

// Ranges of memory that a copy reads and writes.
class Accesses {
 public:
  void add(Extent extent, Access access) { all_.emplace_back(extent, access); }

  // Whether a byte is both read and written.
  bool conflict() {
    std::ranges::sort(all_, {}, [](const auto& entry) { return entry.first.begin; });
    std::intptr_t read_end = INTPTR_MIN;
    std::intptr_t write_end = INTPTR_MIN;
    for (const auto& [extent, access] : all_) {
      if (extent.begin < (access == Access::write ? read_end : write_end)) return true;
      std::intptr_t& end = access == Access::write ? write_end : read_end;
      end = std::max(end, extent.end);
    }
    return false;
  }

 private:
  std::vector<std::pair<Extent, Access>> all_;
};

}  // namespace

Result<BlockPairs> BlockPairs::of(std::span<const std::int64_t> src,
                                  std::span<const std::int64_t> dst) {
  if (src.size() != dst.size()) {
    return invalid(
        "there are {} source and {} destination block indices; the lists must have equal length",
        src.size(), dst.size());
  }
  KVLANE_TRY(check_distinct("destination block index", dst));
  return BlockPairs{src, dst};
}

Result<BlockCopy::Blocked> BlockCopy::Blocked::of(const View& view, int block_axis,
                                                  std::span<const std::int64_t> indices) {
  const auto rank = std::ssize(view.axes);
  if (block_axis < -rank || block_axis >= rank) {
    return invalid("block_axis {} is not an axis of the shape {}", block_axis, view.shape());
  }
  const auto axis = static_cast<std::size_t>(block_axis < 0 ? block_axis + rank : block_axis);
  KVLANE_TRY(check_in_range("block index", indices, view.axes[axis].count));
  return Blocked{view.select(axis, 0), view.axes[axis], indices};
}

Extent BlockCopy::Blocked::extent(std::int64_t index) const {
  const auto [begin, end] = block.extent();
  return {begin + index * blocks.stride_bytes, end + index * blocks.stride_bytes};
}

Walk BlockCopy::Blocked::walk(std::span<const std::size_t> order) const {
  std::vector<Axis> axes;
  for (const std::size_t axis : order) axes.push_back(block.axes[axis]);
  return {.base = block.data,
          .blocks = indices.data(),
          .block_stride_bytes = blocks.stride_bytes,
          .tiles = std::ssize(indices),
          .tile = Tile::of(axes, element_bytes(block.dtype))};
}

Result<BlockCopy> BlockCopy::create(const BlockCopyOptions& options) {
  if (options.threads < 0 || options.threads > kMaxThreads) {
    return invalid("threads is {}; it must be from 0 to {}", options.threads, kMaxThreads);
  }
  return BlockCopy(options);
}

Result<> BlockCopy::add(const View& src, const View& dst, BlockPairs blocks) {
  if (src.dtype != dst.dtype) {
    return invalid(
        "dtype is {} in the source and {} in the destination; blocks are copied as "
        "bytes, so they must be equal",
        name(src.dtype), name(dst.dtype));
  }
  KVLANE_TRY(within("destination", dst.check_writable()));
  const BlockAxis axis = options_.block_axis;
  KVLANE_ASSIGN(Blocked from, within("source", Blocked::of(src, axis.src, blocks.src)));
  KVLANE_ASSIGN(Blocked to, within("destination", Blocked::of(dst, axis.dst, blocks.dst)));
  if (!std::ranges::equal(from.block.axes, to.block.axes, {}, &Axis::count, &Axis::count)) {
    return invalid("block shape is {} in the source and {} in the destination", from.block.shape(),
                   to.block.shape());
  }
  if (!pairs_.empty() &&
      (src.device != src_.arrays[0].device || dst.device != dst_.arrays[0].device)) {
    return invalid("it goes from {} to {}, but an earlier entry from {} to {}", name(src.device),
                   name(dst.device), name(src_.arrays[0].device), name(dst_.arrays[0].device));
  }

  // In the destination's memory order: if the source has the same, runs are as long as can be.
  std::vector<std::size_t> order(to.block.axes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(),
                    [&](std::size_t i) { return std::abs(to.block.axes[i].stride_bytes); });
  src_.arrays.push_back(src);
  src_.walks.push_back(from.walk(order));
  dst_.arrays.push_back(dst);
  dst_.walks.push_back(to.walk(order));
  pairs_.emplace_back(std::move(from), std::move(to));
  bytes_ += dst_.walks.back().bytes();
  return {};
}

// A byte may be written twice with the same value, as when a pair is repeated.
std::optional<std::size_t> BlockCopy::find_second_write() const {
  return find_overlap(dst_.arrays, [&](std::size_t i, std::size_t j) {
    const auto& [src, dst] = std::tie(src_.arrays, dst_.arrays);
    const std::ptrdiff_t shift = dst[i].data - dst[j].data;
    return shift == src[i].data - src[j].data && src[i].axes == src[j].axes &&
           dst[i].axes == dst[j].axes && (shift == 0 || src[i].axes == dst[i].axes);
  });
}

// With no temporary, a byte that is both read and written would depend on the order of the copy.
// Whole arrays, then whole blocks, nearly always settle it before single runs have to.
Result<> BlockCopy::check_no_overlap() const {
  Accesses arrays;
  for (const View& array : src_.arrays) arrays.add(array.extent(), Access::read);
  for (const View& array : dst_.arrays) arrays.add(array.extent(), Access::write);
  if (!arrays.conflict()) return {};

  Accesses blocks;
  for (const auto& [from, to] : pairs_) {
    for (const std::int64_t index : from.indices) blocks.add(from.extent(index), Access::read);
    for (const std::int64_t index : to.indices) blocks.add(to.extent(index), Access::write);
  }
  if (!blocks.conflict()) return {};

  Accesses runs;
  Cursor src(src_.walks, 0);
  Cursor dst(dst_.walks, 0);
  for (std::int64_t left = bytes_; left > 0;) {
    const std::int64_t length = std::min(src.contiguous(), dst.contiguous());
    if (src.data() != dst.data()) {  // A block copied onto itself changes nothing.
      runs.add(Extent::of(src.data(), length), Access::read);
      runs.add(Extent::of(dst.data(), length), Access::write);
    }
    src.advance(length);
    dst.advance(length);
    left -= length;
  }
  if (!runs.conflict()) return {};
  return invalid(
      "a destination block overlaps a source block in memory; copy through other blocks, in two "
      "calls");
}

Result<> BlockCopy::run() const {
  if (pairs_.empty()) return {};
  KVLANE_TRY(check_no_overlap());
  const int threads = options_.threads == 0 ? default_threads() : options_.threads;
  if (src_.arrays[0].device != Device{} || dst_.arrays[0].device != Device{})
    return copy_on_gpu(src_, dst_, bytes_, options_.after, threads);
  KVLANE_TRY(wait_for(nullptr, options_.after));
  const Stores stores = stores_for(bytes_);
  parallel_for((bytes_ + kTaskBytes - 1) / kTaskBytes, threads, [&](std::int64_t task) {
    const std::int64_t offset = task * kTaskBytes;
    copy(src_.walks, dst_.walks, offset, std::min(kTaskBytes, bytes_ - offset), stores);
  });
  return {};
}

}  // namespace kvlane
