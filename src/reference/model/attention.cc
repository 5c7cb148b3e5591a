#include "reference/model/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/thread_pool.h"
#include "kernels/activation.h"

namespace kvlane::model {
namespace {

constexpr std::int64_t kTileTokens = 64;

// The queries of a few tokens that share one KV head.
struct Tile {
  Blocks blocks;
  std::int64_t position;
  std::int64_t tokens;
  std::int64_t first_row;
  std::int64_t kv_head;
};

void attend_tile(const PagedCache& cache, std::int64_t layer, std::int64_t window, const Tile& tile,
                 const Floats& queries, const Floats& out) {
  const std::int64_t size = cache.shape().head_size;
  const std::int64_t width = queries.columns / cache.shape().heads;  // Of one token's group.
  const std::int64_t rows = tile.tokens * width / size;
  const std::int64_t first = std::max<std::int64_t>(0, tile.position + 1 - window);
  const std::int64_t seen = tile.position + tile.tokens - first;

  thread_local std::vector<float> scratch;
  scratch.resize(std::max<std::size_t>(scratch.size(), (rows + seen) * size + rows * seen));
  const Floats group{scratch.data(), rows, size};
  const Floats plane{group.data + rows * size, seen, size};
  const Floats scores{plane.data + seen * size, rows, seen};
  const auto place = [&](const Floats& in, std::int64_t token) {
    return in.data + (tile.first_row + token) * in.stride + tile.kv_head * width;
  };

  for (std::int64_t token = 0; token < tile.tokens; ++token)
    std::copy_n(place(queries, token), width, group.data + token * width);
  cache.load(layer, 0, tile.blocks, tile.kv_head, first, first + seen, plane.data);
  multiply_transposed(group, plane, scores, 1 / std::sqrt(static_cast<float>(size)));
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::int64_t end = tile.position + row * size / width + 1 - first;
    const std::int64_t begin = std::max<std::int64_t>(0, end - window);
    float* weights = scores.data + row * seen;
    std::fill(weights, weights + begin, 0);
    softmax({weights + begin, weights + end});
    std::fill(weights + end, weights + seen, 0);
  }
  cache.load(layer, 1, tile.blocks, tile.kv_head, first, first + seen, plane.data);
  multiply(scores, plane, group);
  for (std::int64_t token = 0; token < tile.tokens; ++token)
    std::copy_n(group.data + token * width, width, place(out, token));
}

}  // namespace

void attend(const PagedCache& cache, std::int64_t layer, std::int64_t window,
            std::span<const Piece> pieces, const Floats& queries, const Floats& out, int threads) {
  std::vector<Tile> tiles;
  std::int64_t row = 0;
  for (const Piece& piece : pieces) {
    for (std::int64_t at = 0; at < std::ssize(piece.tokens); at += kTileTokens) {
      const std::int64_t tokens = std::min(kTileTokens, std::ssize(piece.tokens) - at);
      for (std::int64_t head = 0; head < cache.shape().heads; ++head)
        tiles.push_back({piece.blocks, piece.position + at, tokens, row + at, head});
    }
    row += std::ssize(piece.tokens);
  }
  parallel_for(std::ssize(tiles), threads,
               [&](std::int64_t i) { attend_tile(cache, layer, window, tiles[i], queries, out); });
}

}  // namespace kvlane::model
