// What a model's files say about generating from it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "kvlane/result.h"

namespace kvlane::model {

// The tokens that end an answer, by the folder's generation_config.json, or else by `config`. It
// warns of the settings there that would change an answer, since only requests set those.
Result<std::vector<std::int64_t>> read_end_tokens(const std::filesystem::path& folder,
                                                  const nlohmann::json& config,
                                                  std::int64_t vocabulary);

}  // namespace kvlane::model
