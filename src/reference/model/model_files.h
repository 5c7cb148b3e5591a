// Where a served model's config and weights are: in a checkpoint, or in shard files.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "io/file.h"

namespace kvlane::model {

struct ModelFiles {
  // A Hugging Face folder, a shard file, or a folder with a shard file for each rank.
  static Result<ModelFiles> open(const FilePath& path, std::int64_t tp_size);

  std::shared_ptr<const nlohmann::json> config;
  std::string config_label;
  std::vector<FilePath> ranks;  // What load_shard takes, for each.
};

// The end of an error about a path that isn't there. Empty unless the path looks like a name on the
// Hugging Face hub, as "Qwen/Qwen3-0.6B" does.
std::string hint_at_hub(const FilePath& path);

// The folder for the tokenizer and the generation config, which a shard file has beside it.
FilePath folder_of(const FilePath& model);

// Ranks read a folder one after the other, and all must find the same files in it.
class Watch {
 public:
  Watch(const FilePath& path, std::int64_t tp_size);
  Result<> check() const;

 private:
  std::vector<File> files_;
};

}  // namespace kvlane::model
