#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cache/description.h"
#include "core/view.h"
#include "kvlane/cache.h"

namespace kvlane {

// The axes of a plane's view.
inline constexpr std::size_t kBlockAxis = 0;
inline constexpr std::size_t kTokenAxis = 1;
inline constexpr std::size_t kHeadAxis = 2;
inline constexpr std::size_t kDimAxis = 3;

// This process's cache: its description, and the memory that no peer learns of.
struct LocalCache {
  static Result<LocalCache> create(const std::vector<Layer>& layers, const CacheOptions& options);

  // By the layer's number in the whole model.
  [[nodiscard]] const View& view(std::int64_t layer, std::int64_t plane) const {
    return views[layer - description.first_layer][plane];
  }

  CacheDescription description;
  std::vector<std::vector<View>> views;
  std::int64_t num_blocks = 0;
  Result<> writable;  // A cache that can't be written can still be offered.
};

}  // namespace kvlane
