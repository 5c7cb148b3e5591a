#include "cache/plan.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <set>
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
  if (!there.is_convertible() || !here.is_convertible()) {
    KVLANE_TRY(
        same("dtype", name(there.dtype), name(here.dtype),
             "a packed or integer plane can't be converted; if uint8 holds FP8, declare it"));
  }
  KVLANE_TRY(same("having a token axis", !there.whole_blocks, !here.whole_blocks, kSameModel));
  KVLANE_TRY(same("being a state", there.unit_tokens() == kMaxTokens,
                  here.unit_tokens() == kMaxTokens, "give both groups a block_size, or neither"));
  KVLANE_TRY(same("block size", there.unit_tokens(), here.unit_tokens(),
                  "a plane without a token axis is copied by whole blocks"));
  KVLANE_TRY(same("the number of KV heads", there.total_heads, here.total_heads,
                  "both sides must serve the same model, and state kv_heads if it is split; a "
                  "plane with one head for each rank needs the same tp_size"));
  return same("head size", there.head_size, here.head_size, kSameModel);
}

// Scales that vary by token are a further plane, of far fewer and wider numbers than the FP8 before
// it. No format has a scale for fewer than 16 values, but a latent's RoPE part is an eighth of it.
bool has_scale_plane_for(const std::vector<PlaneDescription>& planes, std::size_t p) {
  const std::int64_t values = planes[p].head_size;
  return is_fp8(planes[p].dtype) &&
         std::ranges::any_of(std::span(planes).subspan(p + 1), [&](const PlaneDescription& later) {
           if (later.role != Role::unstated) return later.role == Role::scales;
           return !is_fp8(later.dtype) && later.head_size < values &&
                  later.head_size <= std::max<std::int64_t>(1, values / 16);
         });
}

// How many tokens at a time lie together in both caches.
std::int64_t tile_tokens(std::int64_t block_size, const Share& from, const Share& to) {
  for (const Share& share : {from, to}) {
    if (from != to && share.size > 1) block_size = std::gcd(block_size, share.interleave);
  }
  return block_size;
}

Result<> check_layers_match(const std::vector<PlaneDescription>& there,
                            const std::vector<PlaneDescription>& here) {
  KVLANE_TRY(
      same("the number of planes", there.size(), here.size(),
           "both sides must serve the same model, and per-token scales need their planes on both"));
  for (std::size_t p = 0; p < here.size(); ++p) {
    auto matched = check_planes_match(there[p], here[p]);
    if (matched && (has_scale_plane_for(there, p) || has_scale_plane_for(here, p))) {
      matched = same("dtype", name(there[p].dtype), name(here[p].dtype),
                     "a plane with per-token scales can't be converted; if the plane after it "
                     "holds values, state its role");
    }
    if (!matched) return within(fmt::format("plane {}", p), matched);
  }
  return {};
}

// Walking interleaved twins apart would halve every run, and touch each page twice.
bool walk_together(Pairing there, Pairing here) {
  return std::min(there, here) != Pairing::none && std::max(there, here) == Pairing::interleaved;
}

// Indexed by TileAxis.
std::array<Axis, 4> tile_axes(const LocalCache& cache, const Portion& portion, std::int64_t units) {
  const View& first = cache.view(portion.layer, portion.first_plane);
  const View& last = cache.view(portion.layer, portion.first_plane + portion.planes - 1);
  return {Axis{portion.planes, last.data - first.data},
          Axis{units, first.axes[kTokenAxis].stride_bytes},
          Axis{portion.heads, first.axes[kHeadAxis].stride_bytes}, first.axes[kDimAxis]};
}

// The order of decode's own memory. If prefill's is the same, runs are as long as can be on both
// sides. If not, the short runs are reads, which cost less than writes and spare the decode node.
void choose_order(const LocalCache& decode, Portion& portion) {
  const auto axes = tile_axes(decode, portion, portion.tile_units);
  std::ranges::stable_sort(portion.order, std::greater(), [&](TileAxis axis) {
    return std::abs(axes[static_cast<std::size_t>(axis)].stride_bytes);
  });
}

Result<> add_portions(const CacheDescription& prefill, const LocalCache& decode, std::int64_t layer,
                      Plan& plan) {
  const auto& theirs = prefill.layer(layer);
  const auto& ours = decode.description.layer(layer);
  KVLANE_TRY(check_layers_match(theirs, ours));
  const Share from = prefill.share(theirs[0]);
  const Share to = decode.description.share(ours[0]);
  const std::int64_t tile =
      tile_tokens(std::gcd(theirs[0].block_size, ours[0].block_size), from, to);
  for (std::int64_t p = 0, planes = 1; p < std::ssize(ours); p += planes) {
    const bool pair =
        p + 1 < std::ssize(ours) && walk_together(theirs[p + 1].pairing, ours[p + 1].pairing);
    planes = pair ? 2 : 1;
    if (!from.meets(to)) continue;
    if (tile % ours[p].unit_tokens() != 0) {
      return fail(ErrorKind::mismatch,
                  "plane {}: cp_size and cp_interleave are {} and {} there, and {} and {} here; a "
                  "plane without a token axis is copied by whole blocks, so make them equal, or "
                  "cp_interleave a multiple of the block size",
                  p, from.size, from.interleave, to.size, to.interleave);
    }

    // Replicas share the load: one to one if decode has as many, and otherwise in turns by layer.
    const std::int64_t replicas = prefill.replicas(theirs[p]);
    const std::int64_t turn = replicas == decode.description.replicas(ours[p]) ? 0 : layer;
    if (prefill.rank(theirs[p]) % replicas != (decode.description.rank(ours[p]) + turn) % replicas)
      continue;
    const std::int64_t their_first = prefill.first_head(theirs[p]);
    const std::int64_t our_first = decode.description.first_head(ours[p]);
    const std::int64_t first = std::max(their_first, our_first);
    const std::int64_t end = std::min(their_first + theirs[p].heads, our_first + ours[p].heads);
    if (first >= end) continue;

    const bool narrower = element_bytes(ours[p].dtype) < element_bytes(theirs[p].dtype);
    const DType dtype = narrower ? ours[p].dtype : theirs[p].dtype;
    Portion portion{
        .layer = layer,
        .first_plane = p,
        .planes = planes,
        .first_head = first,
        .heads = end - first,
        .dtype = dtype,
        .unit_tokens = ours[p].unit_tokens(),
        .unit_bytes = planes * (end - first) * ours[p].head_size * element_bytes(dtype),
        .tile_units = tile / ours[p].unit_tokens(),
        .window = ours[p].window,
        .chunked = ours[p].chunked,
        .unskipped = !decode.groups[decode.group_of[layer - decode.description.first_layer]].skips,
        .from = from,
        .to = to};
    choose_order(decode, portion);
    plan.portions.push_back(portion);
  }
  return {};
}

Result<> check_portion(const Portion& portion, const CacheDescription& cache) {
  KVLANE_TRY(check_range("layer", portion.layer, cache.first_layer, cache.end_layer() - 1));
  const auto& planes = cache.layer(portion.layer);
  KVLANE_TRY(check_range("planes", portion.planes, 1, 2));
  KVLANE_TRY(
      check_range("first_plane", portion.first_plane, 0, std::ssize(planes) - portion.planes));
  if (portion.planes == 2 && planes[portion.first_plane + 1].pairing == Pairing::none) {
    return invalid("planes {} and {} are not twins", portion.first_plane, portion.first_plane + 1);
  }
  const PlaneDescription& plane = planes[portion.first_plane];
  const std::int64_t first = cache.first_head(plane);
  KVLANE_TRY(check_range("heads", portion.heads, 1, plane.heads));
  KVLANE_TRY(
      check_range("first_head", portion.first_head, first, first + plane.heads - portion.heads));
  const bool converts = portion.dtype != plane.dtype;
  if (converts && !(float_format(portion.dtype) && plane.is_convertible() &&
                    planes[portion.first_plane + portion.planes - 1].is_convertible())) {
    return invalid("{} can't be converted to {}", name(plane.dtype), name(portion.dtype));
  }
  const std::int64_t unit_bytes =
      portion.planes * portion.heads * plane.head_size * element_bytes(portion.dtype);
  KVLANE_TRY(check_range("unit_bytes", portion.unit_bytes, unit_bytes, unit_bytes));
  KVLANE_TRY(
      check_range("unit_tokens", portion.unit_tokens, plane.unit_tokens(), plane.unit_tokens()));
  KVLANE_TRY(check_range("window", portion.window, 1, kMaxTokens));
  if (portion.from != cache.share(plane))
    return invalid("it is not for this rank's share of the tokens; upgrade decode");
  KVLANE_TRY(check_share(portion.to));
  const std::int64_t tile = tile_tokens(plane.block_size, portion.from, portion.to);
  if (portion.tile_units < 1 || tile % portion.unit_tokens != 0 ||
      tile / portion.unit_tokens % portion.tile_units != 0) {
    return invalid("tiles of {} don't divide blocks of {}", portion.tile_units, tile);
  }
  if (!std::ranges::is_permutation(portion.order, Portion().order)) {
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

  Plan plan;
  const std::int64_t end = std::min(prefill.end_layer(), here.end_layer());
  for (auto layer = std::max(prefill.first_layer, here.first_layer); layer < end; ++layer) {
    if (const auto added = add_portions(prefill, decode, layer, plan); !added)
      return added.error().within(fmt::format("layer {}", layer));
  }
  return plan;
}

Result<> Plan::check(const CacheDescription& cache) const {
  KVLANE_TRY(
      check_range("the number of portions", std::ssize(portions), 1, kMaxLayers * kMaxPlanes));
  std::int64_t bytes = 0;
  std::set<std::pair<std::int64_t, std::int64_t>> planes;
  for (const Portion& portion : portions) {
    KVLANE_TRY(check_portion(portion, cache));
    bytes += portion.unit_bytes;
    // So a pull costs no more memory than the cache's own shape needs.
    for (std::int64_t plane = portion.first_plane; plane < portion.first_plane + portion.planes;
         ++plane) {
      if (!planes.emplace(portion.layer, plane).second)
        return invalid("plane {} of layer {} is in two portions", plane, portion.layer);
    }
  }
  return check_range("the bytes of a token", bytes, 1, kMaxTokenBytes);
}

Result<> Plan::check_offered(const CacheDescription& prefill, std::int64_t offered,
                             TokenRange tokens) const {
  if (tokens.end > offered) {
    return fail(ErrorKind::mismatch, "the pull asks for {} tokens, but only {} were offered",
                tokens.end, offered);
  }
  for (const Portion& portion : portions) {
    const PlaneDescription& plane = portion.plane_in(prefill);
    const std::int64_t kept = TokenRange{0, offered}.last(plane.window, plane.chunked).begin;
    const std::int64_t first = portion.kept(tokens).begin;
    if (first >= kept || first == tokens.end) continue;
    if (plane.whole_blocks && plane.window == 1) {
      return fail(ErrorKind::mismatch,
                  "layer {}: its state is that after {} tokens, but the pull needs token {}; pull "
                  "all that were offered",
                  portion.layer, offered, first);
    }
    return fail(ErrorKind::mismatch,
                "layer {}: prefill's window of {} keeps the tokens from {} on, but the pull needs "
                "those from {}; pull all that were offered, or widen that window",
                portion.layer, plane.window, kept, first);
  }
  return {};
}

bool Plan::narrows(const CacheDescription& prefill) const {
  return std::ranges::any_of(portions, [&](const Portion& portion) {
    return portion.dtype != portion.plane_in(prefill).dtype;
  });
}

bool Plan::is_plain() const {
  return std::ranges::none_of(portions, [](const Portion& portion) {
    return portion.chunked || portion.unskipped || portion.from != Share() || portion.to != Share();
  });
}

Tile tile_of(const LocalCache& cache, const Portion& portion, std::int64_t units) {
  const auto axes = tile_axes(cache, portion, units);
  std::array<Axis, 4> ordered;
  std::ranges::transform(portion.order, ordered.begin(),
                         [&](TileAxis axis) { return axes[static_cast<std::size_t>(axis)]; });
  return Tile::of(ordered, element_bytes(cache.view(portion.layer, portion.first_plane).dtype));
}

}  // namespace kvlane
