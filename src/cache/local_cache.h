#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <vector>

#include "cache/description.h"
#include "cache/scales.h"
#include "core/view.h"
#include "kvlane/cache.h"

namespace kvlane {

class Gpu;

// The axes of a plane's view. One that is copied by whole blocks has a token axis of length 1.
inline constexpr std::size_t kBlockAxis = 0;
inline constexpr std::size_t kTokenAxis = 1;
inline constexpr std::size_t kHeadAxis = 2;
inline constexpr std::size_t kDimAxis = 3;

// Peers don't learn of groups, so the two sides may group their layers differently.
struct LocalGroup {
  // The entries of its table that hold those of a request's `tokens` which it has, as far as they
  // come before `until`. A state has no entry until the last token has come.
  [[nodiscard]] TokenRange entries(TokenRange tokens, std::int64_t until = kMaxTokens) const;

  std::int64_t num_blocks = 0;
  std::int64_t block_size = 0;  // 0: it has no layer on this stage.
  std::int64_t window = kMaxTokens;
  bool chunked = false;
  Share share{};
  bool skips = true;
};

// Two groups with planes that begin at the same address, and those planes' block strides.
struct SharedMemory {
  std::array<std::size_t, 2> groups;
  std::array<std::int64_t, 2> block_bytes;

  friend auto operator<=>(const SharedMemory&, const SharedMemory&) = default;
};

// This process's cache: its description, and the memory that no peer learns of.
struct LocalCache {
  static Result<LocalCache> create(const std::vector<Layer>& layers, const CacheOptions& options);
  static const LocalCache& of(const Cache& cache) { return *cache.local_; }

  // By the layer's number in the whole model.
  [[nodiscard]] const View& view(std::int64_t layer, std::int64_t plane) const {
    return views[layer - description.first_layer][plane];
  }

  CacheDescription description;
  Gpu* gpu = nullptr;  // That holds all planes, unless the host does.
  std::vector<std::vector<View>> views;
  std::vector<LocalGroup> groups;
  std::set<SharedMemory> shared;
  std::vector<std::size_t> group_of;  // Each layer.
  Result<> writable;                  // A cache that can't be written can still be offered.
  std::shared_ptr<CurrentScales> scales = std::make_shared<CurrentScales>();
};

}  // namespace kvlane
