// Which files of a folder hold its weights.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "kvlane/result.h"
#include "weights/read/source.h"
#include "weights/read/warnings.h"

namespace kvlane::weights {

// In a safetensors file's metadata, it marks a shard file.
inline constexpr std::string_view kShardVersionKey = "kvlane_format_version";

struct Checkpoint {
  // A Hugging Face folder, or one safetensors file. It reads only the headers.
  static Result<Checkpoint> open(const FilePath& path);

  // Fails if what was read of the files may be of two versions.
  Result<> check_unchanged() const;

  FilePath path;
  std::shared_ptr<const nlohmann::json> config;  // The folder's config.json, or else null JSON.
  std::vector<std::shared_ptr<const File>> files{};
  std::vector<Source> tensors{};  // In the order of their bytes.
  Warnings warnings{};            // Of the folder's files that aren't read.
};

// The file that the config's transformers_weights names, or else model.safetensors, or else the
// files of its index, or else all of the folder's safetensors files. Of a file, that file.
Result<std::vector<FilePath>> list_weight_files(const FilePath& path);

}  // namespace kvlane::weights
