// The tensors of a quantized checkpoint, each with the wide tensor that it is made from.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "weights/load/intake.h"

namespace kvlane::weights {

struct Output {
  [[nodiscard]] Form form() const;
  [[nodiscard]] Form scale_form() const;  // Only with a scheme.

  Source source;  // Under its name in the output.
  Route route;
  // Unset: it is copied. Its block is that of the scales in the file, which divides the block that
  // they are found for.
  std::optional<Scheme> scheme{};
  std::vector<Range> members{};  // The rows of each.
};

// In the order of `tensors`, which must have passed an Intake of the blueprint. A stack of experts
// becomes one matrix for each expert and member, as engines read FP8 experts only so.
Result<std::vector<Output>> list_outputs(const Blueprint& blueprint,
                                         std::span<const Source> tensors);

// Where "layers.N." begins and ends in a name. Without one, an empty range at its last component.
Range find_layer(std::string_view name);

}  // namespace kvlane::weights
