#include "cache/redeal.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

namespace kvlane {
namespace {

// All that a Redeal depends on. Most layers agree in that, and so share one.
struct Recipe {
  friend auto operator<=>(const Recipe&, const Recipe&) = default;

  Share own;
  Share other;
  std::int64_t first_token;
  std::int64_t unit_tokens;
  std::int64_t tile_units;
  std::size_t group;
  std::int64_t block_stride_bytes;
  std::int64_t unit_stride_bytes;
};

Recipe recipe_of(const Portion& portion, const LocalCache& cache, TokenRange tokens) {
  const CacheDescription& description = cache.description;
  const Share own = description.share(portion.plane_in(description));
  const View& view = cache.view(portion.layer, portion.first_plane);
  return {own,
          own == portion.from ? portion.to : portion.from,
          portion.kept(tokens).begin,
          portion.unit_tokens,
          portion.tile_units,
          cache.group_of[portion.layer - description.first_layer],
          view.axes[kBlockAxis].stride_bytes,
          view.axes[kTokenAxis].stride_bytes};
}

Redeal follow(const Recipe& recipe, const LocalCache& cache, const Tables& tables,
              std::int64_t end_token) {
  const std::int64_t block_size = cache.groups[recipe.group].block_size;
  const std::int64_t tile_tokens = recipe.tile_units * recipe.unit_tokens;
  const std::int64_t tile_stride = recipe.tile_units * recipe.unit_stride_bytes;
  // As long as can be, since a GPU's kernel takes the alignment of the tiles from it.
  Redeal dealt{
      .step_bytes = std::max<std::int64_t>(
          1, std::gcd(recipe.block_stride_bytes, block_size > tile_tokens ? tile_stride : 0))};
  const TokenRange tokens{recipe.first_token, end_token};
  const TokenRange tiles = tokens.in_pieces(tile_tokens);
  for (std::int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    const std::int64_t token = tile * tile_tokens;
    if (!recipe.own.has(token) || !recipe.other.has(token)) continue;
    const std::int64_t position = recipe.own.count_before(token);
    dealt.tiles.push_back(tile);
    dealt.places.push_back(
        (tables[recipe.group][position / block_size] * recipe.block_stride_bytes +
         position % block_size / tile_tokens * tile_stride) /
        dealt.step_bytes);
  }
  if (dealt.tiles.empty()) return dealt;
  const std::int64_t before =
      std::max<std::int64_t>(0, tokens.begin - dealt.tiles.front() * tile_tokens);
  const std::int64_t after =
      std::max<std::int64_t>(0, (dealt.tiles.back() + 1) * tile_tokens - tokens.end);
  dealt.units = TokenRange{before, std::ssize(dealt.tiles) * tile_tokens - after}.in_pieces(
      recipe.unit_tokens);
  return dealt;
}

}  // namespace

std::int64_t Redeal::units_before(const Portion& portion, std::int64_t token) const {
  const std::int64_t tile = token / (portion.tile_units * portion.unit_tokens);
  return (std::ranges::lower_bound(tiles, tile) - tiles.begin()) * portion.tile_units;
}

std::vector<std::shared_ptr<const Redeal>> redeal(const Plan& plan, const LocalCache& cache,
                                                  const Tables& tables, TokenRange tokens) {
  std::vector<std::shared_ptr<const Redeal>> all;
  std::map<Recipe, std::shared_ptr<const Redeal>> made;
  for (std::size_t i = 0; i < plan.portions.size(); ++i) {
    const Portion& portion = plan.portions[i];
    if (portion.from == portion.to) continue;
    const Recipe recipe = recipe_of(portion, cache, tokens);
    std::shared_ptr<const Redeal>& dealt = made[recipe];
    if (!dealt) dealt = std::make_shared<const Redeal>(follow(recipe, cache, tables, tokens.end));
    all.resize(plan.portions.size());
    all[i] = dealt;
  }
  return all;
}

}  // namespace kvlane
