#include "cache/local_cache.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <numeric>

#include "cache/device_copy.h"
#include "core/error.h"
#include "core/log.h"
#include "core/overlap.h"
#include "device/gpu.h"

namespace kvlane {
namespace {

bool has_tokens(const Plane& plane) { return plane.array.shape.size() == 4; }

Result<View> view_of(const Plane& plane) {
  KVLANE_ASSIGN(View view, View::of(plane.array));
  const std::size_t rank = view.axes.size();
  if (rank != 4 && (plane.packing.empty() || rank < 2 || rank > 4)) {
    return invalid(
        "the shape is {}; a plane has the four axes [block, token, head, dim], in any memory "
        "order, or with a packing tag [block, head, dim] or [block, dim]",
        view.shape());
  }
  view.axes.insert(view.axes.begin() + kTokenAxis, 4 - rank, Axis{});
  view.dtype = plane.dtype.value_or(view.dtype);
  if (view.dtype != plane.array.dtype &&
      (plane.array.dtype != DType::uint8 || element_bytes(view.dtype) != 1)) {
    return invalid("an array of {} can't be declared to hold {}; only uint8 can stand for FP8",
                   name(plane.array.dtype), name(view.dtype));
  }
  return view;
}

// Which group each layer is in.
Result<std::vector<std::size_t>> assign_layers(const std::vector<Group>& groups,
                                               std::int64_t layers) {
  KVLANE_TRY(check_range("the number of groups", std::ssize(groups), 1, kMaxLayers));
  std::vector<std::size_t> group_of(layers, groups.size());
  for (std::size_t g = 0; g < groups.size(); ++g) {
    for (const std::int64_t layer : groups[g].layers) {
      KVLANE_TRY(check_range(fmt::format("a layer of group {}", g), layer, 0, layers - 1));
      if (group_of[layer] != groups.size())
        return invalid("layer {} is in groups {} and {}", layer, group_of[layer], g);
      group_of[layer] = g;
    }
  }
  const auto left_out = std::ranges::find(group_of, groups.size());
  if (left_out != group_of.end())
    return invalid("layer {} is in no group", left_out - group_of.begin());
  return group_of;
}

// Its numbers come from its first plane with a token axis, or else from its first.
Result<LocalGroup> measure_group(const Group& group, const std::vector<Layer>& layers, Share cp) {
  if (group.chunked && !group.window) return invalid("it is chunked, but has no window");
  KVLANE_TRY(check_range("window", group.window.value_or(1), 1, kMaxTokens));
  KVLANE_TRY(check_range("block_size", group.block_size.value_or(1), 1, kMaxTokens - 1));
  const Plane* first = nullptr;
  for (const std::int64_t layer : group.layers) {
    for (const Plane& plane : layers[layer]) {
      if (first == nullptr || (has_tokens(plane) && !has_tokens(*first))) first = &plane;
    }
  }
  if (first == nullptr || first->array.shape.empty()) return LocalGroup{};
  const auto& shape = first->array.shape;
  // A state is one endless block, and is valid only after the last token.
  const std::int64_t block_size =
      group.block_size.value_or(has_tokens(*first) ? shape[kTokenAxis] : kMaxTokens);
  if (block_size == kMaxTokens) return LocalGroup{shape[kBlockAxis], block_size, 1};
  return LocalGroup{
      shape[kBlockAxis],          block_size, group.window.value_or(kMaxTokens), group.chunked,
      group.dealt ? cp : Share(), group.skips};
}

// The heads of a page are KV heads only if its own group says how many there are.
std::optional<std::int64_t> stated_heads(const Plane& plane, const Group& group,
                                         const CacheOptions& options) {
  if (has_tokens(plane)) return group.kv_heads ? group.kv_heads : options.kv_heads;
  return plane.array.shape.size() == 3 ? group.kv_heads : std::nullopt;
}

// In the whole model, if they are split over that many ranks.
Result<std::int64_t> count_heads(const Plane& plane, const View& view, bool is_first,
                                 std::optional<std::int64_t> stated, std::int64_t ranks) {
  const std::int64_t heads = view.axes[kHeadAxis].count;
  // A recurrent state is split by channels.
  const std::int64_t most = has_tokens(plane) ? kMaxHeads : kMaxHeads * kMaxRanks;
  KVLANE_TRY(check_range("the number of heads here", heads, 1, most));
  const auto kv_heads = plane.kv_heads ? plane.kv_heads : stated;
  // Nothing says that ranks hold the same opaque bytes, so each holds a share of its own.
  if (!kv_heads) return has_tokens(plane) ? heads : heads * ranks;
  KVLANE_TRY(check_range("kv_heads", *kv_heads, 1, most));
  // It may say that ranks repeat any run of its heads.
  if (plane.kv_heads) return *kv_heads;
  const std::int64_t share = std::max<std::int64_t>(1, *kv_heads / ranks);
  // A later plane may have one head for several of the first's, as per-token scales do.
  if (heads == share || (!is_first && share % heads == 0)) return *kv_heads * heads / share;
  return invalid("the shape is {}, with {} heads, but kv_heads={} over tp_size={} gives a rank {}",
                 view.shape(), heads, *kv_heads, ranks, share);
}

Pairing pairing_of(const View& previous, const View& view) {
  if (previous.dtype != view.dtype || previous.axes != view.axes) return Pairing::none;
  const auto [begin, end] = view.select(kBlockAxis, 0).extent();
  return std::abs(view.data - previous.data) < end - begin ? Pairing::interleaved : Pairing::twin;
}

Result<> place_plane(LocalCache& cache, const View& view) {
  const Device first = cache.views[0].empty() ? view.device : cache.views[0][0].device;
  if (view.device != first)
    return invalid("it is on {}, but the cache's first plane is on {}", name(view.device),
                   name(first));
  KVLANE_ASSIGN(cache.gpu, Gpu::open(view.device));
  if (cache.gpu == nullptr) return {};
  KVLANE_TRY(check_block_bytes(
      Tile::of(std::span(view.axes).subspan(kTokenAxis), element_bytes(view.dtype)).bytes));
  return cache.gpu->check_holds(view);
}

// Appends a plane to the cache's last layer.
Result<> add_plane(LocalCache& cache, const Plane& plane, const LocalGroup& group,
                   std::optional<std::int64_t> kv_heads) {
  KVLANE_ASSIGN(const View view, view_of(plane));
  KVLANE_TRY(place_plane(cache, view));
  if (view.axes[kBlockAxis].count != group.num_blocks ||
      (has_tokens(plane) && view.axes[kTokenAxis].count != group.block_size)) {
    return invalid("the shape is {}, but its group has {} blocks of {} tokens", view.shape(),
                   group.num_blocks, group.block_size);
  }
  auto& views = cache.views.back();
  auto& planes = cache.description.layers.back();
  PlaneDescription added{.dtype = view.dtype,
                         .packing = plane.packing,
                         .heads = view.axes[kHeadAxis].count,
                         .head_size = view.axes[kDimAxis].count,
                         .block_size = group.block_size,
                         .whole_blocks = !has_tokens(plane),
                         .window = group.window,
                         .chunked = group.chunked,
                         .dealt = group.share.size > 1,
                         .role = plane.role};
  // Context-parallel ranks that aren't dealt its tokens may repeat its heads, or split them
  // further.
  const CacheDescription& place = cache.description;
  const bool repeated = kv_heads && added.heads * place.tp_size == *kv_heads;
  KVLANE_ASSIGN(added.total_heads, count_heads(plane, view, views.empty(), kv_heads,
                                               repeated ? place.tp_size : place.ranks(added)));
  if (!views.empty() && planes.back().has_shape_of(added))
    added.pairing = pairing_of(views.back(), view);
  planes.push_back(std::move(added));
  views.push_back(view);
  return {};
}

// Within a group, as in `[(k, v)] * layers`, each layer would overwrite the one before.
Result<> check_disjoint(const LocalCache& cache, std::size_t group) {
  std::vector<View> views;
  std::vector<std::size_t> layers;
  for (std::size_t i = 0; i < cache.views.size(); ++i) {
    if (cache.group_of[i] != group) continue;
    views.insert(views.end(), cache.views[i].begin(), cache.views[i].end());
    layers.resize(views.size(), i);
  }
  const auto later = find_overlap(views);
  if (!later) return {};
  return invalid(
      "a plane of layer {} is the same memory as an earlier one, or overlaps it, so the cache "
      "can't "
      "be written",
      layers[*later]);
}

// Groups may share memory, if a block belongs to one at a time.
Result<> find_shared_memory(LocalCache& cache) {
  for (std::size_t group = 0; group < cache.groups.size(); ++group)
    KVLANE_TRY(check_disjoint(cache, group));
  std::map<const std::byte*, std::map<std::size_t, std::int64_t>> users;
  for (std::size_t i = 0; i < cache.views.size(); ++i) {
    const std::size_t group = cache.group_of[i];
    for (const View& view : cache.views[i]) {
      const std::int64_t bytes =
          std::max<std::int64_t>(1, std::abs(view.axes[kBlockAxis].stride_bytes));
      auto& others = users[view.data];
      for (const auto& [other, other_bytes] : others)
        cache.shared.insert(SharedMemory{{other, group}, {other_bytes, bytes}});
      others[group] = bytes;
    }
  }
  return {};
}

void warn_of_unstated_heads(const CacheDescription& description, const std::vector<Layer>& layers) {
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const PlaneDescription& plane = description.layers[i].front();
    const bool splits = plane.heads * description.tp_size <= plane.total_heads;
    if (plane.heads == 1 || splits || layers[i].front().kv_heads) continue;
    log(LogLevel::warning,
        "without kv_heads, all {} ranks are taken to hold the same {} heads; if they are split, "
        "state kv_heads",
        description.tp_size, plane.heads);
    return;
  }
}

}  // namespace

TokenRange LocalGroup::entries(TokenRange tokens, std::int64_t until) const {
  if (block_size == 0 || (block_size == kMaxTokens && until < tokens.end)) return {};
  const TokenRange kept = tokens.unless_skipping(skips).last(window, chunked);
  return share.local({kept.begin, std::clamp(until, kept.begin, kept.end)}).in_pieces(block_size);
}

Result<LocalCache> LocalCache::create(const std::vector<Layer>& layers,
                                      const CacheOptions& options) {
  KVLANE_TRY(check_range("the number of layers", std::ssize(layers), 1, kMaxLayers));
  KVLANE_TRY(check_range("first_layer", options.first_layer, 0, kMaxLayers));
  LocalCache cache;
  cache.description = {
      .model = options.model,
      .tp_rank = options.tp_rank,
      .tp_size = options.tp_size,
      .first_layer = options.first_layer,
      .total_layers = options.total_layers.value_or(options.first_layer + std::ssize(layers)),
      .cp = {options.cp_rank, options.cp_size, options.cp_interleave}};
  KVLANE_TRY(cache.description.check_ranks());
  if (options.cp_size == 1) cache.description.cp = {};

  std::vector<Group> groups = options.groups;
  if (groups.empty()) {
    groups.push_back({.layers = std::vector<std::int64_t>(layers.size())});
    std::iota(groups[0].layers.begin(), groups[0].layers.end(), 0);
  }
  KVLANE_ASSIGN(cache.group_of, assign_layers(groups, std::ssize(layers)));
  for (std::size_t g = 0; g < groups.size(); ++g) {
    KVLANE_ASSIGN(
        cache.groups.emplace_back(),
        within(fmt::format("group {}", g), measure_group(groups[g], layers, cache.description.cp)));
  }
  for (std::size_t i = 0; i < layers.size(); ++i) {
    KVLANE_TRY(check_range(fmt::format("the number of planes in layer {}", i),
                           std::ssize(layers[i]), 1, kMaxPlanes));
    cache.views.emplace_back();
    cache.description.layers.emplace_back();
    const std::size_t g = cache.group_of[i];
    for (std::size_t p = 0; p < layers[i].size(); ++p) {
      const std::string where = fmt::format("layer {}, plane {}", i, p);
      const auto kv_heads = stated_heads(layers[i][p], groups[g], options);
      KVLANE_TRY(within(where, add_plane(cache, layers[i][p], cache.groups[g], kv_heads)));
      if (cache.writable) cache.writable = within(where, cache.views[i][p].check_writable());
    }
  }
  KVLANE_TRY(cache.description.check());
  KVLANE_ASSIGN(ScaleSet scales, ScaleSet::make(options.scales, cache.description));
  cache.scales->set(std::move(scales));
  if (cache.writable) cache.writable = find_shared_memory(cache);
  warn_of_unstated_heads(cache.description, layers);
  return cache;
}

Result<Cache> Cache::create(const std::vector<Layer>& layers, const CacheOptions& options) {
  KVLANE_ASSIGN(LocalCache local, LocalCache::create(layers, options));
  return Cache(std::make_shared<const LocalCache>(std::move(local)));
}

std::int64_t Cache::num_blocks() const { return local_->groups[local_->group_of[0]].num_blocks; }

std::int64_t Cache::block_size() const {
  return local_->groups[local_->group_of[0]].block_size % kMaxTokens;
}

Result<> Cache::set_scales(const Scales& scales) {
  KVLANE_ASSIGN(ScaleSet set, ScaleSet::make(scales, local_->description));
  local_->scales->set(std::move(set));
  return {};
}

}  // namespace kvlane
