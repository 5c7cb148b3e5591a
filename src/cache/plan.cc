#include "cache/plan.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <string>

#include "core/error.h"
#include "core/text.h"

namespace kvlane {
namespace {

template <class T>
Result<> same(std::string_view what, const T& there, const T& here, std::string_view way_out) {
  if (there == here) return {};
  return fail(ErrorKind::mismatch, "{} is {} there and {} here; {}", what, there, here, way_out);
}

constexpr std::string_view kSameModel = "both sides must serve the same model";

Result<> check_planes_match(const PlaneDescription& there, const PlaneDescription& here) {
  KVLANE_TRY(same("packing", quote(there.packing), quote(here.packing),
                  "packed planes are copied only between equal tags"));
  KVLANE_TRY(
      same("dtype", name(there.dtype), name(here.dtype), "both caches must have the same dtype"));
  KVLANE_TRY(same("the number of KV heads", there.total_heads, here.total_heads,
                  "both sides must serve the same model, and state kv_heads if it is split"));
  KVLANE_TRY(same("head size", there.head_size, here.head_size, kSameModel));
  return same("scale", there.scale, here.scale, "both caches must have the same scales");
}

Result<> check_layers_match(const std::vector<PlaneDescription>& there,
                            const std::vector<PlaneDescription>& here) {
  KVLANE_TRY(same("the number of planes", there.size(), here.size(), kSameModel));
  for (std::size_t p = 0; p < here.size(); ++p) {
    auto matched = check_planes_match(there[p], here[p]);
    if (!matched) return within(fmt::format("plane {}", p), matched);
  }
  return {};
}

// Walking interleaved twins apart would halve every run, and touch each page twice.
bool walk_together(Pairing there, Pairing here) {
  return std::min(there, here) != Pairing::none && std::max(there, here) == Pairing::interleaved;
}

// The order of decode's own memory. If prefill's is the same, runs are as long as can be on both
// sides. If not, the short runs are reads, which cost less than writes and spare the decode node.
void choose_order(const LocalCache& decode, std::int64_t tile_tokens, Part& part) {
  const auto axes = tile_axes(decode, part, tile_tokens);
  std::ranges::stable_sort(part.order, std::greater(), [&](TileAxis axis) {
    return std::abs(axes[static_cast<std::size_t>(axis)].stride_bytes);
  });
}

void add_parts(const CacheDescription& prefill, const LocalCache& decode, std::int64_t layer,
               Plan& plan) {
  const auto& theirs = prefill.layer(layer);
  const auto& ours = decode.description.layer(layer);
  for (std::int64_t p = 0, planes = 1; p < std::ssize(ours); p += planes) {
    const bool pair =
        p + 1 < std::ssize(ours) && walk_together(theirs[p + 1].pairing, ours[p + 1].pairing);
    planes = pair ? 2 : 1;

    // Replicas share the load: one to one if decode has as many, and otherwise in turns by layer.
    const std::int64_t replicas = prefill.replicas(theirs[p]);
    const std::int64_t turn = replicas == decode.description.replicas(ours[p]) ? 0 : layer;
    if (prefill.tp_rank % replicas != (decode.description.tp_rank + turn) % replicas) continue;
    const std::int64_t their_first = prefill.first_head(theirs[p]);
    const std::int64_t our_first = decode.description.first_head(ours[p]);
    const std::int64_t first = std::max(their_first, our_first);
    const std::int64_t end = std::min(their_first + theirs[p].heads, our_first + ours[p].heads);
    if (first >= end) continue;

    Part part{.layer = layer,
              .first_plane = p,
              .planes = planes,
              .first_head = first,
              .heads = end - first,
              .token_bytes = planes * (end - first) * ours[p].head_bytes()};
    choose_order(decode, plan.tile_tokens, part);
    plan.parts.push_back(part);
  }
}

Result<> check_part(const Part& part, const CacheDescription& cache) {
  KVLANE_TRY(check_range("layer", part.layer, cache.first_layer, cache.end_layer() - 1));
  const auto& planes = cache.layer(part.layer);
  KVLANE_TRY(check_range("planes", part.planes, 1, 2));
  KVLANE_TRY(check_range("first_plane", part.first_plane, 0, std::ssize(planes) - part.planes));
  if (part.planes == 2 && planes[part.first_plane + 1].pairing == Pairing::none) {
    return invalid("planes {} and {} are not twins", part.first_plane, part.first_plane + 1);
  }
  const PlaneDescription& plane = planes[part.first_plane];
  const std::int64_t first = cache.first_head(plane);
  KVLANE_TRY(check_range("heads", part.heads, 1, plane.heads));
  KVLANE_TRY(check_range("first_head", part.first_head, first, first + plane.heads - part.heads));
  const std::int64_t token_bytes = part.planes * part.heads * plane.head_bytes();
  KVLANE_TRY(check_range("token_bytes", part.token_bytes, token_bytes, token_bytes));
  if (!std::ranges::is_permutation(part.order, Part().order)) {
    return invalid("the order doesn't name each axis once");
  }
  return {};
}

}  // namespace

Result<Plan> Plan::make(const CacheDescription& prefill, const LocalCache& decode) {
  const CacheDescription& here = decode.description;
  KVLANE_TRY(same("model", quote(prefill.model), quote(here.model), kSameModel));
  KVLANE_TRY(same("the number of layers", prefill.total_layers, here.total_layers,
                  "both sides must serve the same model, and state total_layers if it is split"));

  Plan plan{.tile_tokens = std::gcd(prefill.block_size, here.block_size)};
  const std::int64_t end = std::min(prefill.end_layer(), here.end_layer());
  for (auto layer = std::max(prefill.first_layer, here.first_layer); layer < end; ++layer) {
    auto matched = check_layers_match(prefill.layer(layer), here.layer(layer));
    if (!matched) return matched.error().within(fmt::format("layer {}", layer));
    add_parts(prefill, decode, layer, plan);
  }
  return plan;
}

Result<> Plan::check(const CacheDescription& cache) const {
  if (tile_tokens < 1 || cache.block_size % tile_tokens != 0) {
    return invalid("tiles of {} tokens don't divide blocks of {}", tile_tokens, cache.block_size);
  }
  KVLANE_TRY(check_range("the number of parts", std::ssize(parts), 1, kMaxLayers * kMaxPlanes));
  for (const Part& part : parts) KVLANE_TRY(check_part(part, cache));
  return check_range("the bytes of a token", token_bytes(), 1, kMaxTokenBytes);
}

std::int64_t Plan::token_bytes() const {
  std::int64_t bytes = 0;
  for (const Part& part : parts) bytes += part.token_bytes;
  return bytes;
}

Result<> check_coverage(const CacheDescription& decode, std::span<const Plan* const> plans) {
  struct Heads {
    std::int64_t layer, plane, first, end;
    auto operator<=>(const Heads&) const = default;
  };
  std::vector<Heads> supplied;
  for (const Plan* plan : plans) {
    for (const Part& part : plan->parts) {
      for (std::int64_t p = part.first_plane; p < part.first_plane + part.planes; ++p) {
        supplied.push_back({part.layer, p, part.first_head, part.first_head + part.heads});
      }
    }
  }
  std::ranges::sort(supplied);

  auto next = supplied.begin();
  for (std::int64_t layer = decode.first_layer; layer < decode.end_layer(); ++layer) {
    for (std::int64_t p = 0; const PlaneDescription& plane : decode.layer(layer)) {
      std::int64_t head = decode.first_head(plane);
      const std::int64_t end = head + plane.heads;
      for (; next != supplied.end() && next->layer == layer && next->plane == p; ++next) {
        if (next->first > head) break;
        if (next->first < head) {
          return invalid("two tickets supply head {} of layer {}; pass one for each prefill rank",
                         next->first, layer);
        }
        head = next->end;
      }
      if (head != end) {
        return invalid("no ticket supplies head {} of layer {}; pass one for each prefill rank",
                       head, layer);
      }
      ++p;
    }
  }
  return {};
}

std::array<Axis, 4> tile_axes(const LocalCache& cache, const Part& part, std::int64_t tokens) {
  const View& first = cache.view(part.layer, part.first_plane);
  const View& last = cache.view(part.layer, part.first_plane + part.planes - 1);
  return {Axis{part.planes, last.data - first.data},
          Axis{tokens, first.axes[kTokenAxis].stride_bytes},
          Axis{part.heads, first.axes[kHeadAxis].stride_bytes}, first.axes[kDimAxis]};
}

}  // namespace kvlane
