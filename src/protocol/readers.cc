#include "protocol/readers.h"

#include <algorithm>
#include <limits>

namespace kvlane::protocol {

void Readers::add(const Reader& rank) {
  Steps& steps = shapes_[{rank.tp_size, rank.total_layers}][rank.tp_rank];
  steps.try_emplace(0, 0);
  ++steps[rank.first_layer];
  if (rank.end_layer < rank.total_layers) --steps[rank.end_layer];
}

std::int64_t Readers::complete() const {
  std::int64_t readers = 0;
  for (const auto& [shape, ranks] : shapes_) {
    if (std::ssize(ranks) < shape.first) continue;
    std::int64_t least = std::numeric_limits<std::int64_t>::max();
    for (const auto& [tp_rank, steps] : ranks) {
      std::int64_t releases = 0;
      for (const auto& [layer, step] : steps) {
        releases += step;
        least = std::min(least, releases);
      }
    }
    readers += least;
  }
  return readers;
}

}  // namespace kvlane::protocol
