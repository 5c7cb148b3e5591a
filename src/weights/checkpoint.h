#pragma once

#include <string_view>
#include <vector>

#include "kvlane/result.h"
#include "weights/source.h"

namespace kvlane::weights {

// In a safetensors file's metadata, it marks a shard file.
inline constexpr std::string_view kShardVersionKey = "kvlane_format_version";

// The tensors of a Hugging Face folder, or of one safetensors file, in the order of their bytes.
// A folder's are in model.safetensors, or else in the files of its index, or else in all of its
// safetensors files.
Result<std::vector<Source>> open_checkpoint(const Path& path);

}  // namespace kvlane::weights
