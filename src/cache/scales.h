// A cache's scales. They can be replaced, so a request keeps the set that it began with.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "cache/description.h"
#include "kvlane/cache.h"

namespace kvlane {

inline constexpr std::int64_t kMaxScales = 100'000;  // Values in a set.

struct ScaleSet {
  // Gives the set a new id.
  static Result<ScaleSet> make(const Scales& scales, const CacheDescription& cache);

  Result<> check(const CacheDescription& cache) const;
  // One value, or one for each of the rank's heads. `layer` counts from the cache's first.
  [[nodiscard]] std::span<const float> of(std::int64_t layer, std::int64_t plane) const;

  std::uint64_t id = 0;  // No two sets of a process share one. 0: all scales are 1.
  std::vector<std::vector<std::vector<float>>> values{};  // Empty, or a layer empty, stands for 1.
};

using SharedScales = std::shared_ptr<const ScaleSet>;

class CurrentScales {
 public:
  [[nodiscard]] SharedScales get() const {
    const std::scoped_lock lock(mutex_);
    return scales_;
  }
  void set(ScaleSet scales) {
    const std::scoped_lock lock(mutex_);
    scales_ = std::make_shared<const ScaleSet>(std::move(scales));
  }

 private:
  mutable std::mutex mutex_;
  SharedScales scales_;
};

// Fails unless there is one value, or one for each of `heads`, and each is finite and above zero.
Result<> check_scale(std::span<const float> values, std::int64_t heads);

}  // namespace kvlane
