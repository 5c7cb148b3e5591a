#include "protocol/readers.h"

#include <algorithm>
#include <limits>

namespace kvlane::protocol {

void Readers::add(const Reader& reader) {
  Steps& steps = shapes_[{reader.ranks, reader.total_layers}][reader.rank];
  steps.try_emplace(0, 0);
  ++steps[reader.first_layer];
  if (reader.end_layer < reader.total_layers) --steps[reader.end_layer];
}

std::int64_t Readers::complete() const {
  std::int64_t readers = 0;
  for (const auto& [shape, ranks] : shapes_) {
    if (std::ssize(ranks) < shape.first) continue;
    std::int64_t least = std::numeric_limits<std::int64_t>::max();
    for (const auto& [rank, steps] : ranks) {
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
