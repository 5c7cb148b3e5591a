// Shard files: safetensors, with metadata from which the blueprint can be made again.
#pragma once

#include <memory>

#include "weights/store/shard_state.h"

namespace kvlane::weights {

Result<> write_shard_file(const FilePath& path, const ShardState& shard);

// `request` is `options`, parsed.
Result<std::shared_ptr<ShardState>> read_shard_file(const FilePath& path,
                                                    const ShardOptions& options, Request request);

}  // namespace kvlane::weights
