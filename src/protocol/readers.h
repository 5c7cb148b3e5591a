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
    return {cache.tp_rank, cache.tp_size, cache.first_layer, cache.end_layer(), cache.total_layers};
  }

  std::int64_t tp_rank = 0;
  std::int64_t tp_size = 1;
  std::int64_t first_layer = 0;
  std::int64_t end_layer = 1;
  std::int64_t total_layers = 1;
};

// Counts an offer's readers. Prefill isn't told decode's shape: each rank states its own place,
// and a reader is complete once releases have come from every rank of every pipeline stage.
class Readers {
 public:
  void add(const Reader& rank);
  [[nodiscard]] std::int64_t complete() const;

 private:
  // Within one TP rank: by how much the number of releases rises at each layer.
  using Steps = std::map<std::int64_t, std::int64_t>;
  // Readers may differ in shape: (tp_size, total_layers), then tp_rank.
  std::map<std::pair<std::int64_t, std::int64_t>, std::map<std::int64_t, Steps>> shapes_;
};

}  // namespace kvlane::protocol
