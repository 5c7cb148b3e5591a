// The largest model that any part takes.
#pragma once

#include <cstdint>

namespace kvlane {

inline constexpr std::int64_t kMaxLayers = 1024;
inline constexpr std::int64_t kMaxRanks = 4096;
inline constexpr std::int64_t kMaxHeads = 4096;

}  // namespace kvlane
