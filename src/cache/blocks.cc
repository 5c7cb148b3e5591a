// insert_blocks_to_device: pairs up the arrays of two tuples or of two caches, for one copy.
#include "kvlane/blocks.h"

#include <algorithm>
#include <string>
#include <vector>

#include "cache/block_copy.h"
#include "cache/block_table.h"
#include "core/error.h"
#include "core/text.h"

namespace kvlane {
namespace {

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

Result<> add_entry(BlockCopy& copy, const std::optional<View>& src, const std::optional<View>& dst,
                   BlockPairs blocks) {
  if (src && dst) return copy.add(*src, *dst, blocks);
  return invalid("the {} is absent but the {} is not", src ? "destination" : "source",
                 src ? "source" : "destination");
}

// One scale equals the same for each head.
bool same_scale(std::span<const float> a, std::span<const float> b) {
  for (std::size_t i = 0; i < std::max(a.size(), b.size()); ++i) {
    if (a[i % a.size()] != b[i % b.size()]) return false;
  }
  return true;
}

// In what arrays can't show. Bytes mean other values under another scale or packing.
Result<> check_alike(const LocalCache& src, const LocalCache& dst) {
  if (src.views.size() != dst.views.size()) {
    return invalid("the source has {} layers and the destination {}", src.views.size(),
                   dst.views.size());
  }
  if (src.group_of != dst.group_of || src.groups.size() != dst.groups.size())
    return invalid("the source and the destination group their layers differently");
  const SharedScales src_scales = src.scales->get();
  const SharedScales dst_scales = dst.scales->get();
  for (std::int64_t layer = 0; layer < std::ssize(src.views); ++layer) {
    const auto& from = src.description.layers[layer];
    const auto& to = dst.description.layers[layer];
    if (from.size() != to.size()) {
      return invalid("layer {} has {} planes in the source and {} in the destination", layer,
                     from.size(), to.size());
    }
    for (std::int64_t plane = 0; plane < std::ssize(from); ++plane) {
      if (from[plane].packing != to[plane].packing) {
        return invalid("layer {}, plane {}: packing is {} in the source and {} in the destination",
                       layer, plane, quote(from[plane].packing), quote(to[plane].packing));
      }
      if (same_scale(src_scales->of(layer, plane), dst_scales->of(layer, plane))) continue;
      return invalid(
          "layer {}, plane {}: the scale differs between the source and the destination; blocks "
          "are "
          "copied as bytes, so give both caches the same scales",
          layer, plane);
    }
  }
  return {};
}

Result<std::vector<BlockPairs>> pair_groups(std::size_t groups, const BlockTables& src,
                                            const BlockTables& dst) {
  if (src.groups.size() != groups || dst.groups.size() != groups) {
    return invalid(
        "the block indices must have a list for each of the caches' {} groups, but the source's "
        "have "
        "{} and the destination's {}",
        groups, src.groups.size(), dst.groups.size());
  }
  std::vector<BlockPairs> pairs;
  for (std::size_t group = 0; group < groups; ++group) {
    const auto paired = BlockPairs::of(src.groups[group], dst.groups[group]);
    KVLANE_ASSIGN(pairs.emplace_back(),
                  groups == 1 ? paired : within(fmt::format("group {}", group), paired));
  }
  return pairs;
}

}  // namespace

Result<> insert_blocks_to_device(const BlockArrays& src_cache, const BlockArrays& dst_cache,
                                 std::span<const std::int64_t> src_block_indices,
                                 std::span<const std::int64_t> dst_block_indices,
                                 const BlockCopyOptions& options) {
  KVLANE_ASSIGN(BlockCopy copy, BlockCopy::create(options));
  KVLANE_ASSIGN(const BlockPairs blocks, BlockPairs::of(src_block_indices, dst_block_indices));
  const auto* src_tuple = std::get_if<TensorTuple>(&src_cache);
  const auto* dst_tuple = std::get_if<TensorTuple>(&dst_cache);
  KVLANE_ASSIGN(const Members src, within("source", members_of(src_cache, dst_tuple)));
  KVLANE_ASSIGN(const Members dst, within("destination", members_of(dst_cache, src_tuple)));
  if (src.size() != dst.size()) {
    return invalid("the source has {} entries and the destination {}", src.size(), dst.size());
  }

  std::vector<std::size_t> present;
  for (std::size_t i = 0; i < src.size(); ++i) {
    if (!src[i] && !dst[i]) continue;
    auto added = add_entry(copy, src[i], dst[i], blocks);
    if (!added) return src.size() == 1 ? added : within(fmt::format("entry {}", i), added);
    present.push_back(i);
  }
  if (const auto second = copy.find_second_write()) {
    return invalid(
        "entry {}: the destination is the same memory as an earlier entry, or overlaps it",
        present[*second]);
  }
  return copy.run();
}

Result<> insert_blocks_to_device(const Cache& src_cache, const Cache& dst_cache,
                                 const BlockTables& src_block_indices,
                                 const BlockTables& dst_block_indices,
                                 const BlockCopyOptions& options) {
  if (options.block_axis.src != 0 || options.block_axis.dst != 0)
    return invalid("block_axis is for arrays; a Cache's planes have their blocks on axis 0");
  KVLANE_ASSIGN(BlockCopy copy, BlockCopy::create(options));
  const LocalCache& src = LocalCache::of(src_cache);
  const LocalCache& dst = LocalCache::of(dst_cache);
  KVLANE_TRY(check_alike(src, dst));
  KVLANE_ASSIGN(const auto blocks,
                pair_groups(src.groups.size(), src_block_indices, dst_block_indices));
  for (std::size_t layer = 0; layer < src.views.size(); ++layer) {
    for (std::size_t plane = 0; plane < src.views[layer].size(); ++plane) {
      const auto added =
          copy.add(src.views[layer][plane], dst.views[layer][plane], blocks[src.group_of[layer]]);
      if (!added) return within(fmt::format("layer {}, plane {}", layer, plane), added);
    }
  }
  KVLANE_TRY(within("destination", check_targets(dst, dst_block_indices.groups)));
  return copy.run();
}

Result<> swap_out_blocks_to_host(const BlockArrays& src_cache, const BlockArrays& dst_cache,
                                 std::span<const std::int64_t> src_block_indices,
                                 std::span<const std::int64_t> dst_block_indices,
                                 const BlockCopyOptions& options) {
  return insert_blocks_to_device(src_cache, dst_cache, src_block_indices, dst_block_indices,
                                 options);
}

Result<> swap_out_blocks_to_host(const Cache& src_cache, const Cache& dst_cache,
                                 const BlockTables& src_block_indices,
                                 const BlockTables& dst_block_indices,
                                 const BlockCopyOptions& options) {
  return insert_blocks_to_device(src_cache, dst_cache, src_block_indices, dst_block_indices,
                                 options);
}

}  // namespace kvlane
