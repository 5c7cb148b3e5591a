#include "weights/read/checkpoint.h"

#include <algorithm>
#include <map>
#include <string>
#include <unordered_set>

#include "core/error.h"
#include "core/text.h"
#include "io/json.h"
#include "weights/read/safetensors.h"

namespace kvlane::weights {
namespace {

// Each file, with the tensors that it must hold.
using Listing = std::map<FilePath, std::vector<std::string>>;

// A name is judged, not where a link leads: the hub's cache links to files outside the folder.
Result<FilePath> find_within(const FilePath& folder, const FilePath& file) {
  if (file.is_absolute() || std::ranges::find(file, "..") != file.end())
    return invalid("it names {}, which is outside the folder", quote(file.native()));
  return folder / file.lexically_normal();
}

Result<Listing> list_index(const Json& index, const FilePath& folder) {
  const Json& map = field(index, "weight_map");
  if (!map.is_object() || map.empty()) return invalid("weight_map is missing or empty");
  Listing listing;
  for (const auto& [name, value] : map.items()) {
    const FilePath file = value.is_string() ? value.get<std::string>() : "";
    if (file.empty()) return invalid("the file of {} is {}", quote(name), excerpt(value));
    KVLANE_ASSIGN(const FilePath found, find_within(folder, file));
    const auto [entry, is_new] = listing.try_emplace(found);
    if (is_new && !is_present(entry->first)) {
      return fail(ErrorKind::io, "it names {}, which is missing", quote(file.native()));
    }
    entry->second.push_back(name);
  }
  return listing;
}

Result<Listing> list_folder(const FilePath& path) {
  Listing listing;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error), end; entry != end;
       entry.increment(error)) {
    const FilePath& file = entry->path();
    if (file.extension() == ".safetensors" && !file.filename().native().starts_with('.')) {
      listing[file];
    }
  }
  if (error) return fail(ErrorKind::io, "{}: {}", printable(path.native()), error.message());
  return listing;
}

Result<Listing> list_files(const FilePath& path, const Json& config) {
  if (!is_folder(path)) return Listing{{path, {}}};
  FilePath chosen = path / "model.safetensors";
  if (!field(config, "transformers_weights").is_null()) {
    const std::string label = printable((path / "config.json").native());
    KVLANE_ASSIGN(const auto name, within(label, get_text(config, "transformers_weights")));
    KVLANE_ASSIGN(chosen, within(label + ": transformers_weights", find_within(path, name)));
  } else if (!is_present(chosen)) {
    chosen += ".index.json";
    if (!is_present(chosen)) return list_folder(path);
  }
  if (chosen.extension() != ".json") return Listing{{chosen, {}}};
  KVLANE_ASSIGN(const Json index, read_object(chosen));
  return within(printable(chosen.native()), list_index(index, path));
}

// An update's folder needs no config.
Json read_config(const FilePath& path, Warnings& warnings) {
  const FilePath file = path / "config.json";
  if (!is_present(file)) return {};
  Result<Json> config = read_object(file);
  if (config) return std::move(*config);
  warnings.add("not checked against the shard, as it can't be read", file.native());
  return {};
}

void warn_of_others(const FilePath& folder, const Listing& listing, Warnings& warnings) {
  constexpr std::string_view kAdapter =
      "an adapter is not applied, unless it has been merged into the weights";
  const FilePath pickled = folder / "adapter_model.bin";
  if (is_present(pickled)) warnings.add(kAdapter, pickled.native());
  for (const auto& [file, promised] : list_folder(folder).value_or(Listing{})) {
    if (listing.contains(file)) continue;
    warnings.add(
        file.stem() == "adapter_model" ? kAdapter : "not read, as other files hold the checkpoint",
        file.native());
  }
}

Result<> check_promised(const Safetensors& file, const std::vector<std::string>& promised) {
  std::unordered_set<std::string_view> held;
  for (const Source& tensor : file.tensors) held.insert(tensor.name());
  for (const std::string& tensor : promised) {
    if (held.contains(tensor)) continue;
    return fail(ErrorKind::corrupt, "{}: {} is missing, though the index puts it there",
                file.file->label(), quote(tensor));
  }
  return {};
}

}  // namespace

Result<std::vector<FilePath>> list_weight_files(const FilePath& path) {
  Warnings unheard;
  KVLANE_ASSIGN(const Listing listing, list_files(path, read_config(path, unheard)));
  std::vector<FilePath> files;
  for (const auto& [file, promised] : listing) files.push_back(file);
  return files;
}

Result<> Checkpoint::check_unchanged() const {
  // A writer that has replaced only some of the files may have begun before they were opened.
  const bool some_stay = std::ranges::any_of(files, &File::is_in_place);
  for (const auto& file : files)
    KVLANE_TRY(some_stay && file->is_replaced() ? file->check_in_place() : file->check_unchanged());
  return {};
}

Result<Checkpoint> Checkpoint::open(const FilePath& path) {
  Checkpoint checkpoint{.path = path, .config = {}};
  checkpoint.config = std::make_shared<const Json>(read_config(path, checkpoint.warnings));
  KVLANE_ASSIGN(const Listing listing, list_files(path, *checkpoint.config));
  if (is_folder(path)) warn_of_others(path, listing, checkpoint.warnings);
  for (const auto& [name, promised] : listing) {
    KVLANE_ASSIGN(const Safetensors file, Safetensors::open(name));
    if (file.metadata.contains(kShardVersionKey)) {
      if (listing.size() == 1 || !promised.empty())
        return invalid("{}: it is a shard file, not a checkpoint", printable(name.native()));
      checkpoint.warnings.add("not read, as a shard file is no part of a checkpoint",
                              name.native());
      continue;
    }
    KVLANE_TRY(check_promised(file, promised));
    checkpoint.files.push_back(file.file);
    checkpoint.tensors.insert(checkpoint.tensors.end(), file.tensors.begin(), file.tensors.end());
  }
  if (!checkpoint.tensors.empty()) return checkpoint;
  return fail(ErrorKind::io, "{}: it holds no weights in safetensors, the only format that is read",
              printable(path.native()));
}

}  // namespace kvlane::weights
