#include "cache/description.h"

#include <tuple>

#include "core/error.h"
#include "core/text.h"

namespace kvlane {
namespace {

Result<> check_plane(const PlaneDescription& plane, std::int64_t ranks) {
  KVLANE_TRY(check_label("packing", plane.packing));
  KVLANE_TRY(check_range("the number of KV heads", plane.total_heads, 1, kMaxHeads * kMaxRanks));
  KVLANE_TRY(check_range("the number of heads here", plane.heads, 1, plane.total_heads));
  KVLANE_TRY(check_range("head size", plane.head_size, 1, kMaxTokenBytes / plane.heads));
  if (plane.total_heads % plane.heads != 0 || ranks * plane.heads % plane.total_heads != 0) {
    return invalid("{} KV heads don't split evenly over {} ranks", plane.total_heads, ranks);
  }
  if (plane.dealt && plane.block_size == kMaxTokens)
    return invalid("a state has no tokens to deal");
  KVLANE_TRY(check_range("block size", plane.block_size, 1, kMaxTokens));
  return check_range("window", plane.window, 1, kMaxTokens);
}

}  // namespace

bool PlaneDescription::has_shape_of(const PlaneDescription& other) const {
  const auto shape = [](const PlaneDescription& p) {
    return std::tie(p.dtype, p.total_heads, p.heads, p.head_size, p.whole_blocks);
  };
  return shape(*this) == shape(other);
}

Result<> check_share(const Share& share) {
  KVLANE_TRY(check_range("cp_size", share.size, 1, kMaxRanks));
  KVLANE_TRY(check_range("cp_rank", share.rank, 0, share.size - 1));
  return check_range("cp_interleave", share.interleave, 1, kMaxTokens);
}

Result<> CacheDescription::check_ranks() const {
  KVLANE_TRY(check_range("tp_size", tp_size, 1, kMaxRanks));
  KVLANE_TRY(check_range("tp_rank", tp_rank, 0, tp_size - 1));
  KVLANE_TRY(check_share(cp));
  return check_range("tp_size times cp_size", ranks(), 1, kMaxRanks);
}

Result<> CacheDescription::check() const {
  KVLANE_TRY(check_label("model", model));
  KVLANE_TRY(check_range("the number of layers", std::ssize(layers), 1, kMaxLayers));
  KVLANE_TRY(check_ranks());
  KVLANE_TRY(check_range("first_layer", first_layer, 0, kMaxLayers - std::ssize(layers)));
  KVLANE_TRY(check_range("total_layers", total_layers, end_layer(), kMaxLayers));
  std::int64_t token_bytes = 0;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const auto& planes = layers[i];
    KVLANE_TRY(check_range(fmt::format("the number of planes in layer {}", i), std::ssize(planes),
                           1, kMaxPlanes));
    for (std::size_t p = 0; p < planes.size(); ++p) {
      auto checked = check_plane(planes[p], ranks(planes[p]));
      if (planes[p].pairing != Pairing::none &&
          (p == 0 || !planes[p - 1].has_shape_of(planes[p]))) {
        checked = invalid("it is not the twin of the plane before it");
      }
      if (planes[p].block_size != planes[0].block_size || planes[p].window != planes[0].window ||
          planes[p].chunked != planes[0].chunked || planes[p].dealt != planes[0].dealt) {
        checked = invalid("its block size or window is not that of its layer");
      }
      if (!checked) return within(fmt::format("layer {}, plane {}", i, p), checked);
      token_bytes += planes[p].heads * planes[p].head_bytes();
    }
  }
  return check_range("the size of a token in bytes", token_bytes, 1, kMaxTokenBytes);
}

}  // namespace kvlane
