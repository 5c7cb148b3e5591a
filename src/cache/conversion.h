// What happens to a pull's values on their way, given both sides' dtypes and scales.
//
// A portion is converted once: by prefill if decode's dtype is narrower, and otherwise by decode.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cache/plan.h"
#include "cache/scales.h"
#include "kernels/convert.h"

namespace kvlane {

struct Recoding {
  DType from = DType::uint8;
  DType to = DType::uint8;
  std::vector<Scaling> scalings{};  // By plane, then perhaps by head. Empty: bytes are copied.
};

// What one side does, by portion. Empty if it only copies.
using Conversion = std::vector<Recoding>;

// By portion, then by plane: one value, or one for each of the portion's heads. Empty: all are 1.
using PlanScales = std::vector<std::vector<std::vector<float>>>;

struct ScaledCache {
  const CacheDescription& description;
  const ScaleSet& scales;
};

PlanScales scales_of(const Plan& plan, ScaledCache cache);
// For those that a peer sent.
Result<> check_plan_scales(const Plan& plan, const PlanScales& scales);

Conversion convert_on_prefill(const Plan& plan, ScaledCache prefill, const PlanScales& decode);

struct DecodeConversion {
  Conversion conversion{};
  std::string loss{};  // Names a conversion, on either side, that loses precision or range.
};

// Refuses by name what has other scales and can't be converted.
Result<DecodeConversion> convert_on_decode(const Plan& plan, ScaledCache prefill,
                                           ScaledCache decode);

}  // namespace kvlane
