// What one prefill rank supplies to one decode rank, and in what order.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "cache/description.h"
#include "cache/local_cache.h"
#include "kvlane/result.h"

namespace kvlane {

enum class TileAxis : std::uint8_t { plane, token, head, dim };

// Some heads of one plane, or of two twins. Layers and heads are numbered as in the whole model.
struct Part {
  std::int64_t layer = 0;
  std::int64_t first_plane = 0;
  std::int64_t planes = 1;
  std::int64_t first_head = 0;
  std::int64_t heads = 0;
  std::int64_t token_bytes = 0;
  // Of the elements within a tile, outermost first.
  std::array<TileAxis, 4> order{TileAxis::plane, TileAxis::token, TileAxis::head, TileAxis::dim};

  friend bool operator==(const Part&, const Part&) = default;
};

// A pull's bytes are one stream: part by part, and within a part tile by tile. Tile t holds those
// of the tokens [t * tile_tokens, (t + 1) * tile_tokens) that were asked for.
//
// Decode makes the plan, once for each peer, and sends it. So prefill only has to execute it, and
// the way that plans are chosen can change without changing the wire format.
struct Plan {
  // Refuses by name what doesn't match. A peer that has nothing for this rank gives no parts.
  static Result<Plan> make(const CacheDescription& prefill, const LocalCache& decode);

  // Fails unless `cache` can execute the plan without leaving its arrays.
  Result<> check(const CacheDescription& cache) const;

  [[nodiscard]] std::int64_t token_bytes() const;

  std::int64_t tile_tokens = 1;  // Divides both block sizes, so that no tile spans two blocks.
  std::vector<Part> parts{};

  friend bool operator==(const Plan&, const Plan&) = default;
};

// Fails unless `plans` together supply every head of every plane of `decode` exactly once.
Result<> check_coverage(const CacheDescription& decode, std::span<const Plan* const> plans);

// The part's axes in `cache` for a tile of `tokens` tokens, indexed by TileAxis.
std::array<Axis, 4> tile_axes(const LocalCache& cache, const Part& part, std::int64_t tokens);

}  // namespace kvlane
