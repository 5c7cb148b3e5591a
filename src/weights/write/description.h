// The config.json of a quantized checkpoint.
#pragma once

#include <span>
#include <string>

#include <nlohmann/json_fwd.hpp>

#include "weights/write/outputs.h"

namespace kvlane::weights {

// The wide checkpoint's config, with the schemes and the ignore list of those outputs. The dialect
// is compressed-tensors, the only one that has every scheme and that every engine reads.
std::string describe_outputs(nlohmann::json config, const Blueprint& blueprint,
                             std::span<const Output> outputs);

}  // namespace kvlane::weights
