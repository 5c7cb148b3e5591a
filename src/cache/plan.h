// What one prefill rank supplies to one decode rank, and in what order.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "cache/description.h"
#include "cache/local_cache.h"
#include "core/numbers.h"
#include "kernels/walk.h"
#include "kvlane/result.h"

namespace kvlane {

enum class TileAxis : std::uint8_t { plane, token, head, dim };

// Some heads of one plane, or of two twins. Layers and heads are numbered as in the whole model.
// A unit is a token, or a whole block of a plane that has no token axis.
struct Portion {
  [[nodiscard]] TokenRange kept(TokenRange tokens) const {
    return tokens.unless_skipping(!unskipped).last(window, chunked);
  }
  [[nodiscard]] const PlaneDescription& plane_in(const CacheDescription& cache) const {
    return cache.layer(layer)[first_plane];
  }

  std::int64_t layer = 0;
  std::int64_t first_plane = 0;
  std::int64_t planes = 1;
  std::int64_t first_head = 0;
  std::int64_t heads = 0;
  DType dtype = DType::uint8;  // On the wire: the narrower side's, or else prefill's.
  std::int64_t unit_tokens = 1;
  std::int64_t unit_bytes = 0;       // On the wire.
  std::int64_t tile_units = 1;       // Divides both sides' blocks, so that no tile spans two.
  std::int64_t window = kMaxTokens;  // Decode's.
  // Of the elements within a tile, outermost first.
  std::array<TileAxis, 4> order{TileAxis::plane, TileAxis::token, TileAxis::head, TileAxis::dim};
  bool chunked = false;    // Decode's.
  bool unskipped = false;  // It ignores the pull's first token.
  // Prefill's tokens and decode's. Those in both are sent. If the shares differ, a tile lies within
  // a turn of each; if not, tiles count the local positions.
  Share from{};
  Share to{};

  friend bool operator==(const Portion&, const Portion&) = default;
};

// A pull's bytes are one payload: portion by portion, and within a portion tile by tile. Tile t
// holds those of the units [t * tile_units, (t + 1) * tile_units) that were asked for.
//
// Decode makes the plan, once for each peer, and sends it. So prefill only has to execute it, and
// the way that plans are chosen can change without changing the wire format.
struct Plan {
  // Refuses by name what doesn't match. A peer that has nothing for this rank gives no portions.
  static Result<Plan> make(const CacheDescription& prefill, const LocalCache& decode);

  // Fails unless `cache` can execute the plan without leaving its arrays.
  Result<> check(const CacheDescription& cache) const;

  // Fails unless an offer of `offered` tokens from `prefill` holds all that a pull of `tokens`
  // needs.
  Result<> check_offered(const CacheDescription& prefill, std::int64_t offered,
                         TokenRange tokens) const;

  // Whether prefill converts any portion, and so needs decode's scales.
  [[nodiscard]] bool narrows(const CacheDescription& prefill) const;

  // Whether a peer of the first release would understand it.
  [[nodiscard]] bool is_plain() const;

  std::vector<Portion> portions{};

  friend bool operator==(const Plan&, const Plan&) = default;
};

// How a tile of `units` units lies in `cache`, in the portion's order.
Tile tile_of(const LocalCache& cache, const Portion& portion, std::int64_t units);

}  // namespace kvlane
