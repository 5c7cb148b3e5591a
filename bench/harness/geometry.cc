#include "bench/harness/geometry.h"

#include <algorithm>
#include <array>
#include <fstream>

#include <toml++/toml.h>

#include "core/error.h"
#include "core/text.h"
#include "reference/model/model_files.h"
#include "weights/plan/model.h"

namespace kvlane::harness {
namespace {

constexpr std::size_t kMaxFileBytes = 1 << 20;

struct Builtin {
  std::string_view name;
  std::string_view toml;
};
constexpr auto kBuiltins = std::to_array<Builtin>({
#include "builtin_models.inc"
});

struct Count {
  std::string_view key;
  std::int64_t Geometry::* member;
  std::int64_t most;
};
constexpr auto kCounts = std::to_array<Count>({{"layers", &Geometry::layers, 1024},
                                               {"planes", &Geometry::planes, 8},
                                               {"kv_heads", &Geometry::kv_heads, 4096},
                                               {"head_size", &Geometry::head_size, 65536}});

Result<> set(Geometry& geometry, std::string_view key, const toml::node& value) {
  if (key == "dtype") {
    if (!value.is_string()) return invalid("dtype must be a name in quotes");
    KVLANE_ASSIGN(geometry.dtype, parse_dtype(value.as_string()->get()));
    return {};
  }
  const auto* count = std::ranges::find(kCounts, key, &Count::key);
  if (count == kCounts.end()) {
    return invalid("unknown key {}; the keys are layers, planes, kv_heads, head_size and dtype",
                   quote(key));
  }
  const std::int64_t number = value.value_exact<std::int64_t>().value_or(0);
  if (number < 1 || number > count->most) {
    return invalid("{} must be a whole number from 1 to {}", key, count->most);
  }
  geometry.*count->member = number;
  return {};
}

// A sparse indexer's keys are left out, and so are recurrent states.
Result<Geometry> of_model(const FilePath& path) {
  KVLANE_ASSIGN(const auto files, model::ModelFiles::open(path, /*tp_size=*/1));
  KVLANE_ASSIGN(const auto model, within(files.config_label, weights::Model::parse(*files.config)));
  Geometry found{.name = printable(path.native()), .dtype = model.dtype};
  for (const weights::Dims& dims : model.layers) {
    if (dims.attends == 0 || dims.shares_kv != 0) continue;
    const bool latent = dims.kv_rank != 0;
    const std::int64_t size = latent ? dims.kv_rank + dims.rope_size : dims.head_size;
    if (dims.compression != 0 || (!latent && dims.value_size != size) ||
        (found.layers != 0 && (found.kv_heads != dims.kv_heads || found.head_size != size))) {
      return invalid("{}: its caches differ in shape; describe one kind in a TOML file",
                     found.name);
    }
    found = {found.name, found.layers + 1, latent ? 1 : 2, dims.kv_heads, size, model.dtype};
  }
  if (found.layers == 0) return invalid("{}: the model has no KV cache", found.name);
  return found;
}

}  // namespace

Result<Geometry> Geometry::load(const std::string& name_or_path) {
  const auto* builtin = std::ranges::find(kBuiltins, name_or_path, &Builtin::name);
  if (builtin != kBuiltins.end()) return parse(builtin->toml, name_or_path);
  if (is_folder(name_or_path) || name_or_path.ends_with(".safetensors"))
    return of_model(name_or_path);

  std::ifstream file(name_or_path, std::ios::binary);
  std::string text(kMaxFileBytes + 1, '\0');
  file.read(text.data(), std::ssize(text));
  if (!file.is_open() || file.bad()) {
    return invalid("{} is not a model's folder, a readable TOML file, or one of {}{}",
                   quote(name_or_path), builtin_names(), model::hint_at_hub(name_or_path));
  }
  text.resize(file.gcount());
  if (text.size() > kMaxFileBytes) {
    return invalid("{} is over the limit of {} bytes", quote(name_or_path), kMaxFileBytes);
  }
  return parse(text, printable(name_or_path));
}

Result<Geometry> Geometry::parse(std::string_view toml, const std::string& name) {
  toml::table table;
  try {
    table = toml::parse(to_utf8(std::string(toml)));
  } catch (const toml::parse_error& error) {
    return invalid("{}, line {}: {}", name, error.source().begin.line,
                   printable(error.description()));
  }
  Geometry geometry{.name = name};
  for (const auto& [key, value] : table) {
    KVLANE_TRY(within(fmt::format("{}, line {}", name, key.source().begin.line),
                      set(geometry, key.str(), value)));
  }
  for (const Count& count : kCounts) {
    if (geometry.*count.member == 0) return invalid("{}: {} is missing", name, count.key);
  }
  return geometry;
}

std::string Geometry::builtin_names() {
  std::string names;
  for (const Builtin& builtin : kBuiltins) {
    names += fmt::format("{}{}", names.empty() ? "" : ", ", builtin.name);
  }
  return names;
}

}  // namespace kvlane::harness
