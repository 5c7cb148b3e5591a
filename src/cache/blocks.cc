// insert_blocks_to_device: pairs up the arrays, checks everything, then runs one copy.
#include "kvlane/blocks.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <string>
#include <utility>

#include "cache/block_table.h"
#include "cache/device_copy.h"
#include "core/error.h"
#include "core/overlap.h"
#include "core/thread_pool.h"
#include "core/view.h"
#include "device/after.h"
#include "kernels/copy.h"

namespace kvlane {
namespace {

// One thread's turn: long enough to pay for waking it, short enough to even out the threads.
constexpr std::int64_t kTaskBytes = std::int64_t{1} << 20;

using Members = std::vector<std::optional<View>>;

// One side's arrays. `other_tuple` is the other side, if that is a tuple.
Result<Members> members_of(const BlockArrays& arrays, const TensorTuple* other_tuple) {
  Members members;
  if (const auto* tuple = std::get_if<TensorTuple>(&arrays)) {
    for (const auto& tensor : *tuple) {
      auto& member = members.emplace_back();
      if (!tensor) continue;
      KVLANE_ASSIGN(member, within(fmt::format("entry {}", members.size() - 1), View::of(*tensor)));
    }
    return members;
  }
  KVLANE_ASSIGN(const View view, View::of(std::get<TensorView>(arrays)));
  if (other_tuple == nullptr) return Members{view};

  const auto present = std::ranges::count_if(*other_tuple, &std::optional<TensorView>::has_value);
  if (view.axes.empty() || view.axes[0].count != present) {
    return invalid(
        "an array that meets a tuple of {} arrays must stack as many on axis 0, but its "
        "shape is {}",
        present, view.shape());
  }
  std::int64_t next = 0;
  for (const auto& tensor : *other_tuple) {
    members.push_back(tensor ? std::optional(view.select(0, next++)) : std::nullopt);
  }
  return members;
}

// An array as block 0 and the step to the next.
struct Blocked {
  [[nodiscard]] Extent extent(std::int64_t index) const {
    const auto [begin, end] = block.extent();
    return {begin + index * blocks.stride_bytes, end + index * blocks.stride_bytes};
  }

  View block;
  Axis blocks;
};

Result<Blocked> split_blocks(const View& view, int block_axis,
                             std::span<const std::int64_t> indices) {
  const auto rank = std::ssize(view.axes);
  if (block_axis < -rank || block_axis >= rank) {
    return invalid("block_axis {} is not an axis of the shape {}", block_axis, view.shape());
  }
  const auto axis = static_cast<std::size_t>(block_axis < 0 ? block_axis + rank : block_axis);
  KVLANE_TRY(check_in_range("block index", indices, view.axes[axis].count));
  return Blocked{view.select(axis, 0), view.axes[axis]};
}

Walk walk_blocks(const Blocked& array, std::span<const std::size_t> order,
                 std::span<const std::int64_t> indices) {
  std::vector<Axis> axes;
  for (const std::size_t axis : order) axes.push_back(array.block.axes[axis]);
  return {.base = array.block.data,
          .blocks = indices.data(),
          .block_stride_bytes = array.blocks.stride_bytes,
          .tiles = std::ssize(indices),
          .tile = Tile::of(axes, element_bytes(array.block.dtype))};
}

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

class BlockCopy {
 public:
  BlockCopy(std::span<const std::int64_t> src_indices, std::span<const std::int64_t> dst_indices,
            BlockAxis axis)
      : src_indices_(src_indices), dst_indices_(dst_indices), axis_(axis) {}

  Result<> add(std::size_t index, const std::optional<View>& src, const std::optional<View>& dst) {
    if (!src && !dst) return {};
    if (!src || !dst) {
      return invalid("the {} is absent but the {} is not", src ? "destination" : "source",
                     src ? "source" : "destination");
    }
    if (src->dtype != dst->dtype) {
      return invalid(
          "dtype is {} in the source and {} in the destination; blocks are copied as "
          "bytes, so they must be equal",
          name(src->dtype), name(dst->dtype));
    }
    KVLANE_TRY(within("destination", dst->check_writable()));
    KVLANE_ASSIGN(const auto from, within("source", split_blocks(*src, axis_.src, src_indices_)));
    KVLANE_ASSIGN(const auto to,
                  within("destination", split_blocks(*dst, axis_.dst, dst_indices_)));
    if (!std::ranges::equal(from.block.axes, to.block.axes, {}, &Axis::count, &Axis::count)) {
      return invalid("block shape is {} in the source and {} in the destination",
                     from.block.shape(), to.block.shape());
    }

    if (!entries_.empty() &&
        (src->device != entries_[0].src.device || dst->device != entries_[0].dst.device)) {
      return invalid("it goes from {} to {}, but an earlier entry from {} to {}", name(src->device),
                     name(dst->device), name(entries_[0].src.device), name(entries_[0].dst.device));
    }

    // In the destination's memory order: if the source has the same, runs are as long as can be.
    std::vector<std::size_t> order(to.block.axes.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater(),
                      [&](std::size_t axis) { return std::abs(to.block.axes[axis].stride_bytes); });
    src_.arrays.push_back(*src);
    src_.walks.push_back(walk_blocks(from, order, src_indices_));
    dst_.arrays.push_back(*dst);
    dst_.walks.push_back(walk_blocks(to, order, dst_indices_));
    entries_.push_back({index, *src, *dst, from, to});
    bytes_ += dst_.walks.back().bytes();
    return {};
  }

  // A byte may be written twice only with the same value, as when an entry is repeated.
  Result<> check_destinations() const {
    const auto alike = [&](std::size_t i, std::size_t j) {
      const Entry& a = entries_[i];
      const Entry& b = entries_[j];
      return a.dst.data - b.dst.data == a.src.data - b.src.data;
    };
    const auto later = find_overlap(dst_.arrays, alike);
    if (!later) return {};
    return invalid(
        "entry {}: the destination is the same memory as an earlier entry, or overlaps it",
        entries_[*later].index);
  }

  // With no temporary, a byte that is both read and written would depend on the order of the copy.
  // Whole arrays, then whole blocks, nearly always settle it before single runs have to.
  Result<> check_no_overlap() const {
    Accesses arrays;
    for (const Entry& entry : entries_) {
      arrays.add(entry.src.extent(), Access::read);
      arrays.add(entry.dst.extent(), Access::write);
    }
    if (!arrays.conflict()) return {};

    Accesses blocks;
    for (const Entry& entry : entries_) {
      for (std::size_t i = 0; i < src_indices_.size(); ++i) {
        blocks.add(entry.from.extent(src_indices_[i]), Access::read);
        blocks.add(entry.to.extent(dst_indices_[i]), Access::write);
      }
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

  Result<> run(const After& after, int threads) const {
    if (!entries_.empty() &&
        (entries_[0].src.device != Device{} || entries_[0].dst.device != Device{}))
      return copy_on_gpu(src_, dst_, bytes_, after, threads);
    if (!entries_.empty()) KVLANE_TRY(wait_for(nullptr, after));
    const Stores stores = stores_for(bytes_);
    parallel_for((bytes_ + kTaskBytes - 1) / kTaskBytes, threads, [&](std::int64_t task) {
      const std::int64_t offset = task * kTaskBytes;
      copy(src_.walks, dst_.walks, offset, std::min(kTaskBytes, bytes_ - offset), stores);
    });
    return {};
  }

 private:
  struct Entry {
    std::size_t index;
    View src, dst;
    Blocked from, to;
  };

  std::span<const std::int64_t> src_indices_;
  std::span<const std::int64_t> dst_indices_;
  BlockAxis axis_;
  std::vector<Entry> entries_;
  CopySide src_;
  CopySide dst_;
  std::int64_t bytes_ = 0;
};

}  // namespace

Result<> insert_blocks_to_device(const BlockArrays& src_cache, const BlockArrays& dst_cache,
                                 std::span<const std::int64_t> src_block_indices,
                                 std::span<const std::int64_t> dst_block_indices,
                                 const BlockCopyOptions& options) {
  if (options.threads < 0 || options.threads > kMaxThreads) {
    return invalid("threads is {}; it must be from 0 to {}", options.threads, kMaxThreads);
  }
  if (src_block_indices.size() != dst_block_indices.size()) {
    return invalid(
        "there are {} source and {} destination block indices; the lists must have "
        "equal length",
        src_block_indices.size(), dst_block_indices.size());
  }
  KVLANE_TRY(check_distinct("destination block index", dst_block_indices));

  const auto* src_tuple = std::get_if<TensorTuple>(&src_cache);
  const auto* dst_tuple = std::get_if<TensorTuple>(&dst_cache);
  KVLANE_ASSIGN(const Members src, within("source", members_of(src_cache, dst_tuple)));
  KVLANE_ASSIGN(const Members dst, within("destination", members_of(dst_cache, src_tuple)));
  if (src.size() != dst.size()) {
    return invalid("the source has {} entries and the destination {}", src.size(), dst.size());
  }

  BlockCopy copy(src_block_indices, dst_block_indices, options.block_axis);
  for (std::size_t i = 0; i < src.size(); ++i) {
    auto added = copy.add(i, src[i], dst[i]);
    if (!added) return src.size() == 1 ? added : within(fmt::format("entry {}", i), added);
  }
  KVLANE_TRY(copy.check_destinations());
  KVLANE_TRY(copy.check_no_overlap());
  return copy.run(options.after, options.threads == 0 ? default_threads() : options.threads);
}

Result<> swap_out_blocks_to_host(const BlockArrays& src_cache, const BlockArrays& dst_cache,
                                 std::span<const std::int64_t> src_block_indices,
                                 std::span<const std::int64_t> dst_block_indices,
                                 const BlockCopyOptions& options) {
  return insert_blocks_to_device(src_cache, dst_cache, src_block_indices, dst_block_indices,
                                 options);
}

}  // namespace kvlane
