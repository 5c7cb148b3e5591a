#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "cache/description.h"

namespace kvlane::protocol {

// A decode rank's place in its model.
struct Reader {
  static Reader of(const CacheDescription& cache) {
    if (cache.layers.empty()) return {};
    return {cache.rank(), cache.ranks(), cache.first_layer, cache.end_layer(), cache.total_layers};
  }

  std::int64_t rank = 0;  // Among those of its pipeline stage.
  std::int64_t ranks = 1;
  std::int64_t first_layer = 0;
  std::int64_t end_layer = 1;
  std::int64_t total_layers = 1;
};

// Counts an offer's readers. Prefill isn't told decode's shape: each rank states its own place,
// and a reader is complete once releases have come from every rank of every pipeline stage.
class Readers {
 public:
  void add(const Reader& reader);
  [[nodiscard]] std::int64_t complete() const;

 private:
  // Within one rank: by how much the number of releases rises at each layer.
  using Steps = std::map<std::int64_t, std::int64_t>;
  // Readers may differ in shape: (ranks, total_layers), then rank.
  std::map<std::pair<std::int64_t, std::int64_t>, std::map<std::int64_t, Steps>> shapes_;
};

}  // namespace kvlane::protocol
