#include "reference/model/model_files.h"

#include <map>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "io/json.h"
#include "weights/read/checkpoint.h"
#include "weights/read/safetensors.h"

namespace kvlane::model {
namespace {

using Shards = std::map<FilePath, Json>;  // With their metadata.

// Empty unless all of the path's weights are in shard files. load_shard names any other fault.
Shards list_shard_files(const FilePath& path) {
  Shards shards;
  for (const FilePath& name : weights::list_weight_files(path).value_or(std::vector<FilePath>())) {
    const auto file = weights::Safetensors::open(name);
    if (!file || !file->metadata.contains(weights::kShardVersionKey)) return {};
    shards[name] = Json(file->metadata);
  }
  return shards;
}

Result<std::vector<FilePath>> order_by_rank(const Shards& shards, std::int64_t tp_size) {
  const auto& [first, shared] = *shards.begin();
  std::vector<FilePath> ranks(tp_size);
  for (const auto& [file, metadata] : shards) {
    const std::string label = printable(file.native());
    for (const char* key : {"tp_size", "config", "schemes", "execution", "weights_version"}) {
      if (field(metadata, key) == field(shared, key)) continue;
      return invalid("{} and {} differ in {}, so they are not the ranks of one model", label,
                     printable(first.native()), key);
    }
    KVLANE_ASSIGN(const auto size, within(label, get_text(metadata, "tp_size")));
    if (parse_integer<std::int64_t>(size) != tp_size) {
      return invalid(
          "{}: it is a shard for tp {}, not {}; give that tp, and a folder with all its ranks",
          label, printable(size), tp_size);
    }
    KVLANE_ASSIGN(const auto text, within(label, get_text(metadata, "tp_rank")));
    const std::int64_t rank = parse_integer<std::int64_t>(text).value_or(-1);
    KVLANE_TRY(check_range(label + ": tp_rank", rank, 0, tp_size - 1));
    if (!ranks[rank].empty())
      return invalid("{} and {} are both rank {}", label, printable(ranks[rank].native()), rank);
    ranks[rank] = file;
  }
  for (std::int64_t rank = 0; rank < tp_size; ++rank) {
    if (!ranks[rank].empty()) continue;
    return invalid("{}: there is no shard file for rank {}; give a folder with all {} ranks",
                   printable(first.native()), rank, tp_size);
  }
  return ranks;
}

}  // namespace

std::string hint_at_hub(const FilePath& path) {
  if (path.is_absolute() || path.native().starts_with('.') || !path.has_filename() ||
      std::distance(path.begin(), path.end()) != 2)
    return "";
  const std::string folder = printable(path.filename().native());
  return fmt::format(
      ". kvlane downloads nothing; for a model on the Hugging Face hub, run `hf download {} "
      "--local-dir {}`, and then give --model {}",
      printable(path.native()), folder, folder);
}

Result<ModelFiles> ModelFiles::open(const FilePath& path, std::int64_t tp_size) {
  if (const Shards shards = list_shard_files(path); !shards.empty()) {
    const std::string label = printable(shards.begin()->first.native()) + ": config";
    KVLANE_ASSIGN(auto ranks, order_by_rank(shards, tp_size));
    KVLANE_ASSIGN(const auto text, within(label, get_text(shards.begin()->second, "config")));
    KVLANE_ASSIGN(Json config, within(label, parse_object(text)));
    return ModelFiles{std::make_shared<const Json>(std::move(config)), label, std::move(ranks)};
  }
  if (!is_present(path)) {
    return invalid("there is no folder or file {}{}", quote(path.native()), hint_at_hub(path));
  }
  if (!is_folder(path)) {
    KVLANE_TRY(weights::Safetensors::open(path));
    return invalid("{}: it is no shard file; for a checkpoint, give its folder",
                   printable(path.native()));
  }
  KVLANE_ASSIGN(Json config, read_object(path / "config.json"));
  return ModelFiles{std::make_shared<const Json>(std::move(config)),
                    printable((path / "config.json").native()), std::vector(tp_size, path)};
}

FilePath folder_of(const FilePath& model) { return is_folder(model) ? model : model.parent_path(); }

Watch::Watch(const FilePath& path, std::int64_t tp_size) {
  if (tp_size == 1) return;
  for (const FilePath& name : weights::list_weight_files(path).value_or(std::vector<FilePath>())) {
    auto file = File::open(name);
    if (!file) continue;  // The load says why.
    file->await_next_tick();
    files_.push_back(std::move(*file));
  }
}

Result<> Watch::check() const {
  for (const File& file : files_) KVLANE_TRY(file.check_in_place());
  return {};
}

}  // namespace kvlane::model
