#pragma once

#include <nlohmann/json_fwd.hpp>

#include "kvlane/result.h"

namespace kvlane::weights {

// The config with transformers' defaults and aliases for a model's sizes written out. Model::parse
// takes only what is written, so a shard file's config means the same for ever.
Result<nlohmann::json> spell_out(nlohmann::json config);

// Fails for a key by which transformers would build a model that no family describes.
Result<> check_describable(const nlohmann::json& config);

}  // namespace kvlane::weights
