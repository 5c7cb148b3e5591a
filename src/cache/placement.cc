#include "cache/placement.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/error.h"
#include "core/numbers.h"

namespace kvlane {
namespace {

Result<View> view_plane(const PlaneDescription& plane, std::int64_t blocks,
                        const PlanePlacement& place, std::span<const Window> windows) {
  const std::array counts{blocks, plane.block_size / plane.unit_tokens(), plane.heads,
                          plane.head_size};
  View view{std::bit_cast<std::byte*>(place.address), plane.dtype, {}, /*read_only=*/true};
  bool sound = place.address < std::uint64_t{1} << 62;
  for (std::size_t i = 0; i < counts.size(); ++i) {
    const auto stride = static_cast<std::int64_t>(place.strides[i]);
    sound =
        sound && std::abs(static_cast<double>(stride) * static_cast<double>(counts[i])) < 0x1p53;
    view.axes.push_back({counts[i], stride});
  }
  if (sound) {
    const Extent extent = view.extent();
    const auto after = std::ranges::upper_bound(windows, extent.begin, {},
                                                [](const Window& one) { return one.there.begin; });
    if (after != windows.begin() && extent.end <= (after - 1)->there.end) {
      const auto window = after - 1;
      view.data = window->here + (static_cast<std::intptr_t>(place.address) - window->there.begin);
      return view;
    }
  }
  return invalid("it lies outside the memory that was exposed");
}

Result<> add_layer(LocalCache& cache, const std::vector<PlaneDescription>& planes,
                   const LayerPlacement& layer, std::span<const Window> windows) {
  KVLANE_TRY(check_range("group", layer.group, 0, kMaxLayers - 1));
  KVLANE_TRY(check_range("blocks", layer.blocks, 1, std::int64_t{1} << 52));
  if (layer.planes.size() != planes.size()) return invalid("it has other planes than were told");
  cache.groups.resize(std::max<std::size_t>(cache.groups.size(), layer.group + 1));
  LocalGroup& group = cache.groups[layer.group];
  const Share share = cache.description.share(planes[0]);
  if (group.block_size == 0)
    group = {layer.blocks, planes[0].block_size, planes[0].window, planes[0].chunked, share};
  if (group.num_blocks != layer.blocks || group.block_size != planes[0].block_size ||
      group.share != share)
    return invalid("its blocks are not those of its group");
  cache.group_of.push_back(layer.group);

  std::vector<View>& views = cache.views.emplace_back();
  for (std::size_t p = 0; p < planes.size(); ++p) {
    KVLANE_ASSIGN(View view, view_plane(planes[p], layer.blocks, layer.planes[p], windows));
    if (planes[p].pairing != Pairing::none && view.axes != views.back().axes)
      return invalid("twins have different strides");
    views.push_back(std::move(view));
  }
  return {};
}

}  // namespace

Placement placement_of(const LocalCache& cache) {
  Placement placement;
  for (std::size_t i = 0; i < cache.views.size(); ++i) {
    const std::size_t group = cache.group_of[i];
    LayerPlacement& layer = placement.emplace_back(
        LayerPlacement{static_cast<std::int64_t>(group), cache.groups[group].num_blocks});
    for (const View& view : cache.views[i]) {
      PlanePlacement& plane =
          layer.planes.emplace_back(PlanePlacement{reinterpret_cast<std::uintptr_t>(view.data)});
      std::ranges::transform(view.axes, plane.strides.begin(), &Axis::stride_bytes);
    }
  }
  return placement;
}

std::vector<Extent> extents_of(const LocalCache& cache) {
  std::vector<Extent> planes;
  for (const auto& layer : cache.views) {
    for (const View& view : layer) {
      if (!view.empty()) planes.push_back(view.extent());
    }
  }
  std::ranges::sort(planes, {}, &Extent::begin);
  std::vector<Extent> merged;
  for (const Extent& plane : planes) {
    if (merged.empty() || merged.back().end <= plane.begin) merged.push_back(plane);
    merged.back().end = std::max(merged.back().end, plane.end);
  }
  return merged;
}

Result<LocalCache> view_peer_cache(const CacheDescription& description, const Placement& placement,
                                   std::span<const Window> windows) {
  if (placement.size() != description.layers.size())
    return invalid("it has other layers than were told");
  LocalCache cache;
  cache.description = description;
  for (std::size_t i = 0; i < placement.size(); ++i) {
    KVLANE_TRY(within(fmt::format("layer {}", i),
                      add_layer(cache, description.layers[i], placement[i], windows)));
  }
  return cache;
}

Tables tables_for_peer(const LocalCache& cache, const Tables& tables, TokenRange tokens) {
  Tables needed(tables.size());
  for (std::size_t g = 0; g < tables.size(); ++g) {
    const LocalGroup& group = cache.groups[g];
    if (group.block_size == 0) continue;
    const TokenRange local = group.share.local(tokens);
    needed[g].resize(divide_up(local.end, group.block_size));
    const std::int64_t end = std::min(std::ssize(needed[g]), std::ssize(tables[g]));
    for (auto i = local.begin / group.block_size; i < end; ++i) needed[g][i] = tables[g][i];
  }
  return needed;
}

Result<> check_peer_tables(const LocalCache& peer, const Tables& tables, TokenRange tokens) {
  for (std::size_t g = 0; g < peer.groups.size(); ++g) {
    const LocalGroup& group = peer.groups[g];
    if (group.block_size == 0) continue;
    if (g >= tables.size() ||
        std::ssize(tables[g]) < divide_up(group.share.count_before(tokens.end), group.block_size))
      return invalid("group {} has too few blocks", g);
    KVLANE_TRY(check_in_range("block", tables[g], group.num_blocks));
  }
  return {};
}

}  // namespace kvlane
