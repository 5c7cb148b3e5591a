#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "cache/description.h"

namespace kvlane::protocol {

// Counts an offer's readers. Prefill isn't told decode's shape: each rank states its own place,
// and a reader is complete once releases have come from every rank of every pipeline stage.
class Readers {
 public:
  void add(const CacheDescription& rank);
  [[nodiscard]] std::int64_t complete() const;

 private:
  // Within one TP rank: by how much the number of releases rises at each layer.
  using Steps = std::map<std::int64_t, std::int64_t>;
  // Readers may differ in shape: (tp_size, total_layers), then tp_rank.
  std::map<std::pair<std::int64_t, std::int64_t>, std::map<std::int64_t, Steps>> shapes_;
};

}  // namespace kvlane::protocol
