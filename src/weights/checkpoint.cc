#include "weights/checkpoint.h"

#include <algorithm>
#include <map>
#include <string>
#include <unordered_set>

#include "core/error.h"
#include "core/text.h"
#include "weights/json.h"
#include "weights/safetensors.h"

namespace kvlane::weights {
namespace {

// Each file, with the tensors that it must hold.
using Listing = std::map<Path, std::vector<std::string>>;

// A name is judged, not where a link leads: the hub's cache links to files outside the folder.
Result<Listing> list_index(const Json& index, const Path& folder) {
  const Json& map = field(index, "weight_map");
  if (!map.is_object() || map.empty()) return invalid("weight_map is missing or empty");
  Listing listing;
  for (const auto& [name, value] : map.items()) {
    const Path file = value.is_string() ? value.get<std::string>() : "";
    if (file.empty()) return invalid("the file of {} is {}", quote(name), describe(value));
    if (file.is_absolute() || std::ranges::find(file, "..") != file.end()) {
      return invalid("it names {}, which is outside the folder", quote(file.native()));
    }
    const auto [entry, is_new] = listing.try_emplace(folder / file.lexically_normal());
    if (is_new && !is_present(entry->first)) {
      return fail(ErrorKind::io, "it names {}, which is missing", quote(file.native()));
    }
    entry->second.push_back(name);
  }
  return listing;
}

Result<Listing> list_files(const Path& path) {
  if (!is_folder(path)) return Listing{{path, {}}};
  if (const Path only = path / "model.safetensors"; is_present(only)) return Listing{{only, {}}};
  if (const Path index = path / "model.safetensors.index.json"; is_present(index)) {
    KVLANE_ASSIGN(const Json json, read_object(index));
    return within(printable(index.native()), list_index(json, path));
  }
  Listing listing;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error), end; entry != end;
       entry.increment(error)) {
    const Path& file = entry->path();
    if (file.extension() == ".safetensors" && !file.filename().native().starts_with('.')) {
      listing[file];
    }
  }
  if (error) return fail(ErrorKind::io, "{}: {}", printable(path.native()), error.message());
  return listing;
}

}  // namespace

Result<std::vector<Source>> open_checkpoint(const Path& path) {
  KVLANE_ASSIGN(const Listing listing, list_files(path));
  std::vector<Source> tensors;
  for (const auto& [name, promised] : listing) {
    KVLANE_ASSIGN(const Safetensors file, Safetensors::open(name));
    if (file.metadata.contains(kShardVersionKey)) {
      if (listing.size() > 1) continue;
      return invalid("{}: it is a shard file, not a checkpoint", printable(name.native()));
    }
    std::unordered_set<std::string_view> held;
    for (const Source& tensor : file.tensors) held.insert(tensor.name());
    for (const std::string& tensor : promised) {
      if (held.contains(tensor)) continue;
      return fail(ErrorKind::corrupt, "{}: {} is missing, though the index puts it there",
                  printable(name.native()), quote(tensor));
    }
    tensors.insert(tensors.end(), file.tensors.begin(), file.tensors.end());
  }
  if (!tensors.empty()) return tensors;
  return fail(ErrorKind::io, "{}: it holds no weights in safetensors, the only format that is read",
              printable(path.native()));
}

}  // namespace kvlane::weights
