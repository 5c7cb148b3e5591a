#include "cache/selection.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace kvlane {
namespace {

// `tiles` tiles that each hold `tile_length` tokens, starting with token `begin`.
Walk walk_tiles(const LocalCache& cache, const Selection& selection, const Part& part,
                std::int64_t begin, std::int64_t tile_length, std::int64_t tiles) {
  const CacheDescription& description = cache.description;
  const View& view = cache.view(part.layer, part.first_plane);
  const std::int64_t token_stride = view.axes[kTokenAxis].stride_bytes;
  const std::int64_t tile_tokens = selection.plan->tile_tokens;
  const std::int64_t head =
      part.first_head - description.first_head(description.layer(part.layer)[part.first_plane]);

  const auto axes = tile_axes(cache, part, tile_length);
  std::array<Axis, 4> ordered;
  std::ranges::transform(part.order, ordered.begin(),
                         [&](TileAxis axis) { return axes[static_cast<std::size_t>(axis)]; });
  return {.base = view.data +
                  (head * view.axes[kHeadAxis].stride_bytes + begin % tile_tokens * token_stride),
          .blocks = selection.blocks->data(),
          .block_stride_bytes = view.axes[kBlockAxis].stride_bytes,
          .tiles_per_block = description.block_size / tile_tokens,
          .tile_stride_bytes = tile_tokens * token_stride,
          .first_tile = begin / tile_tokens,
          .tiles = tiles,
          .tile = Tile::of(ordered, element_bytes(view.dtype))};
}

// Up to three walks: the end of a first tile, whole tiles, and the start of a last.
void walk_part(const LocalCache& cache, const Selection& selection, const Part& part,
               std::vector<Walk>& walks) {
  const std::int64_t tile_tokens = selection.plan->tile_tokens;
  for (std::int64_t token = selection.tokens.begin; token < selection.tokens.end;) {
    const std::int64_t left = selection.tokens.end - token;
    const std::int64_t length = std::min(left, tile_tokens - token % tile_tokens);
    const std::int64_t tiles = length == tile_tokens ? left / tile_tokens : 1;
    walks.push_back(walk_tiles(cache, selection, part, token, length, tiles));
    token += tiles * length;
  }
}

}  // namespace

Result<BlockTable> make_block_table(const LocalCache& cache, std::span<const std::int64_t> blocks,
                                    TokenRange tokens, Access access) {
  KVLANE_TRY(check_range("num_tokens", tokens.end, 0, kMaxTokens));
  KVLANE_TRY(check_range("skip_tokens", tokens.begin, 0, tokens.end));
  if (tokens.size() == 0) return std::make_shared<const std::vector<std::int64_t>>();

  const std::int64_t block_size = cache.description.block_size;
  const std::int64_t needed = (tokens.end + block_size - 1) / block_size;
  if (std::ssize(blocks) < needed) {
    return invalid("{} tokens need {} blocks of {}, but {} were given", tokens.end, needed,
                   block_size, blocks.size());
  }
  const auto table = blocks.first(needed);
  const auto used = table.subspan(tokens.begin / block_size);
  KVLANE_TRY(check_in_range("block", used, cache.num_blocks));
  if (access == Access::write) {
    KVLANE_TRY(Result<>(cache.writable));
    KVLANE_TRY(check_distinct("block", used));
  }
  return std::make_shared<const std::vector<std::int64_t>>(table.begin(), table.end());
}

std::int64_t Selection::walk(const LocalCache& cache, std::int64_t offset, std::int64_t length,
                             std::vector<Walk>& walks) const {
  walks.clear();
  auto part = plan->parts.begin();
  for (; offset >= part->token_bytes * tokens.size(); ++part) {
    offset -= part->token_bytes * tokens.size();
  }
  for (std::int64_t walked = 0; walked < offset + length; ++part) {
    walk_part(cache, *this, *part, walks);
    walked += part->token_bytes * tokens.size();
  }
  return offset;
}

}  // namespace kvlane
