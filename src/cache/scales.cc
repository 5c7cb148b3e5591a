#include "cache/scales.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/error.h"

namespace kvlane {

Result<> check_scale(std::span<const float> values, std::int64_t heads) {
  if (values.size() != 1 && std::ssize(values) != heads) {
    return invalid("there are {} scales; give one, or one for each of this rank's {} heads",
                   values.size(), heads);
  }
  for (const float value : values) {
    if (!std::isfinite(value) || value <= 0)
      return invalid("scale is {}; it must be finite and above zero", value);
  }
  return {};
}

Result<ScaleSet> ScaleSet::make(const Scales& scales, const CacheDescription& cache) {
  ScaleSet set;
  bool all_one = true;
  for (const auto& layer : scales) {
    auto& planes = set.values.emplace_back();
    for (const Scale& scale : layer) {
      planes.push_back(scale.values);
      all_one &= std::ranges::all_of(scale.values, [](float value) { return value == 1; });
    }
  }
  KVLANE_TRY(set.check(cache));
  if (all_one) return ScaleSet{};
  static std::atomic<std::uint64_t> last_id = 0;
  set.id = ++last_id;
  return set;
}

Result<> ScaleSet::check(const CacheDescription& cache) const {
  if (!values.empty() && values.size() != cache.layers.size()) {
    return invalid("there are scales for {} layers, but the cache has {}", values.size(),
                   cache.layers.size());
  }
  std::int64_t count = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto& planes = cache.layers[i];
    if (!values[i].empty() && values[i].size() != planes.size()) {
      return invalid("layer {} has {} planes but {} scales", i, planes.size(), values[i].size());
    }
    for (std::size_t p = 0; p < values[i].size(); ++p) {
      const auto checked = check_scale(values[i][p], planes[p].heads);
      if (!checked) return within(fmt::format("layer {}, plane {}", i, p), checked);
      count += std::ssize(values[i][p]);
    }
  }
  return check_range("the number of scales", count, 0, kMaxScales);
}

std::span<const float> ScaleSet::of(std::int64_t layer, std::int64_t plane) const {
  static constexpr float kOne = 1;
  if (values.empty() || values[layer].empty()) return {&kOne, 1};
  return values[layer][plane];
}

}  // namespace kvlane
