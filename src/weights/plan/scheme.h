// How a module is quantized, whichever dialect said so.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "kernels/quantize.h"

namespace kvlane::weights {

// The elements under one scale.
struct Block {
  std::int64_t rows = 128;
  std::int64_t columns = 128;

  friend bool operator==(const Block&, const Block&) = default;
};

enum class Activations : std::uint8_t {
  dynamic,  // Quantized with a scale for each token, or for each group of its values.
  fixed,    // Quantized with the module's input scale.
  wide,
};

inline constexpr std::int64_t kMxGroup = 32;

struct Scheme {
  // Where no config says more. MXFP8 has its groups in activations too.
  static Scheme usual(Granularity granularity) {
    if (granularity != Granularity::group) return {.granularity = granularity};
    return {.granularity = granularity,
            .block = {1, kMxGroup},
            .power_of_two = true,
            .activation_group = kMxGroup};
  }

  [[nodiscard]] bool has_blocks() const { return granularity >= Granularity::block; }
  // Of a matrix of that size.
  [[nodiscard]] Block block_of(std::int64_t rows, std::int64_t columns) const {
    if (has_blocks()) return block;
    return {granularity == Granularity::channel ? 1 : rows, columns};
  }

  friend bool operator==(const Scheme&, const Scheme&) = default;

  Granularity granularity = Granularity::tensor;
  Block block{};
  Activations activations = Activations::dynamic;
  std::optional<float> activation_scale_ub{};
  bool power_of_two = false;          // Whether scales are rounded up to one.
  std::int64_t activation_group = 0;  // The columns under a dynamic scale. 0: all of them.
};

// By enumerator. Shard files hold these words.
inline constexpr auto kGranularityNames =
    std::to_array<std::string_view>({"tensor", "channel", "block", "group"});
inline constexpr auto kActivationsNames =
    std::to_array<std::string_view>({"dynamic", "static", "wide"});

inline std::string_view name_of(Granularity granularity) {
  return kGranularityNames.at(static_cast<std::size_t>(granularity));
}

inline std::string_view name_of(Activations activations) {
  return kActivationsNames.at(static_cast<std::size_t>(activations));
}

}  // namespace kvlane::weights
