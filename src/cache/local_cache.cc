#include "cache/local_cache.h"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "core/error.h"
#include "core/log.h"

namespace kvlane {
namespace {

Result<View> view_of(const Plane& plane) {
  KVLANE_ASSIGN(View view, View::of(plane.array));
  if (view.axes.size() != 4) {
    return invalid(
        "the shape is {}; a plane has the four axes [block, token, head, dim], in any "
        "memory order",
        view.shape());
  }
  view.dtype = plane.dtype.value_or(view.dtype);
  if (view.dtype != plane.array.dtype &&
      (plane.array.dtype != DType::uint8 || element_bytes(view.dtype) != 1)) {
    return invalid("an array of {} can't be declared to hold {}; only uint8 can stand for FP8",
                   name(plane.array.dtype), name(view.dtype));
  }
  return view;
}

Pairing pairing_of(const View& previous, const View& view) {
  if (previous.dtype != view.dtype || previous.axes != view.axes) return Pairing::none;
  const auto [begin, end] = view.select(kBlockAxis, 0).extent();
  return std::abs(view.data - previous.data) < end - begin ? Pairing::interleaved : Pairing::twin;
}

Result<> check_scales(const std::vector<Layer>& layers, const CacheOptions& options) {
  if (options.scales.empty()) return {};
  if (options.scales.size() != layers.size()) {
    return invalid("there are scales for {} layers, but the cache has {}", options.scales.size(),
                   layers.size());
  }
  for (std::size_t i = 0; i < layers.size(); ++i) {
    if (options.scales[i].size() != layers[i].size()) {
      return invalid("layer {} has {} planes but {} scales", i, layers[i].size(),
                     options.scales[i].size());
    }
  }
  return {};
}

// Appends a plane to the cache's last layer.
Result<> add_plane(LocalCache& cache, const Plane& plane, float scale,
                   const CacheOptions& options) {
  KVLANE_ASSIGN(const View view, view_of(plane));
  CacheDescription& description = cache.description;
  if (cache.views.front().empty()) {
    cache.num_blocks = view.axes[kBlockAxis].count;
    description.block_size = view.axes[kTokenAxis].count;
  }
  if (view.axes[kBlockAxis].count != cache.num_blocks ||
      view.axes[kTokenAxis].count != description.block_size) {
    return invalid("the shape is {}, but the first plane has {} blocks of {} tokens", view.shape(),
                   cache.num_blocks, description.block_size);
  }

  const std::int64_t heads = view.axes[kHeadAxis].count;
  if (options.kv_heads && options.tp_size > 0) {
    const std::int64_t share = std::max<std::int64_t>(1, *options.kv_heads / options.tp_size);
    if (heads != share) {
      return invalid(
          "the shape is {}, with {} heads, but kv_heads={} over tp_size={} gives a rank "
          "{}",
          view.shape(), heads, *options.kv_heads, options.tp_size, share);
    }
  }

  auto& views = cache.views.back();
  description.layers.back().push_back(
      {.dtype = view.dtype,
       .packing = plane.packing,
       .scale = scale,
       .total_heads = options.kv_heads.value_or(heads),
       .heads = heads,
       .head_size = view.axes[kDimAxis].count,
       .pairing = views.empty() ? Pairing::none : pairing_of(views.back(), view)});
  views.push_back(view);
  return {};
}

// As in `[(k, v)] * layers`, where each layer would overwrite the one before.
Result<> check_no_plane_twice(const LocalCache& cache) {
  std::set<const std::byte*> seen;
  for (std::size_t i = 0; i < cache.views.size(); ++i) {
    for (const View& view : cache.views[i]) {
      if (!seen.insert(view.data).second) {
        return invalid(
            "a plane of layer {} is the same memory as an earlier one, so the cache can't be "
            "written",
            i);
      }
    }
  }
  return {};
}

}  // namespace

Result<LocalCache> LocalCache::create(const std::vector<Layer>& layers,
                                      const CacheOptions& options) {
  KVLANE_TRY(check_scales(layers, options));
  KVLANE_TRY(check_range("first_layer", options.first_layer, 0, kMaxLayers));
  LocalCache cache;
  cache.description = {
      .model = options.model,
      .tp_rank = options.tp_rank,
      .tp_size = options.tp_size,
      .first_layer = options.first_layer,
      .total_layers = options.total_layers.value_or(options.first_layer + std::ssize(layers))};

  for (std::size_t i = 0; i < layers.size(); ++i) {
    KVLANE_TRY(check_range(fmt::format("the number of planes in layer {}", i),
                           std::ssize(layers[i]), 1, kMaxPlanes));
    cache.views.emplace_back();
    cache.description.layers.emplace_back();
    for (std::size_t p = 0; p < layers[i].size(); ++p) {
      const std::string where = fmt::format("layer {}, plane {}", i, p);
      const float scale = options.scales.empty() ? 1.0F : options.scales[i][p];
      KVLANE_TRY(within(where, add_plane(cache, layers[i][p], scale, options)));
      if (cache.writable) cache.writable = within(where, cache.views[i][p].check_writable());
    }
  }
  KVLANE_TRY(cache.description.check());
  if (cache.writable) cache.writable = check_no_plane_twice(cache);
  if (const std::int64_t heads = cache.description.layers[0][0].heads;
      !options.kv_heads && options.tp_size > 1 && heads > 1) {
    log(LogLevel::warning,
        "without kv_heads, all {} ranks are taken to hold the same {} heads; if they are split, "
        "state kv_heads",
        options.tp_size, heads);
  }
  return cache;
}

Result<Cache> Cache::create(const std::vector<Layer>& layers, const CacheOptions& options) {
  KVLANE_ASSIGN(LocalCache local, LocalCache::create(layers, options));
  return Cache(std::make_shared<const LocalCache>(std::move(local)));
}

std::int64_t Cache::num_blocks() const { return local_->num_blocks; }

std::int64_t Cache::block_size() const { return local_->description.block_size; }

}  // namespace kvlane
