#pragma once

#include <nlohmann/json_fwd.hpp>

#include "kvlane/result.h"

namespace kvlane::weights {

// The config with its text followed, and with transformers' defaults and aliases for a model's
// sizes written out. Model::parse takes only what is written, so a shard file's config means the
// same for ever.
Result<nlohmann::json> spell_out(const nlohmann::json& given);

}  // namespace kvlane::weights
