#include "weights/store/shard_file.h"

#include <algorithm>
#include <array>
#include <map>

#include "core/error.h"
#include "core/float_format.h"
#include "core/log.h"
#include "core/text.h"
#include "io/json.h"
#include "weights/load/band_writer.h"
#include "weights/plan/choice.h"
#include "weights/read/checkpoint.h"
#include "weights/read/safetensors.h"

namespace kvlane::weights {
namespace {

constexpr std::string_view kFormatVersion = "1";
constexpr std::string_view kLayoutRevision = "1";

struct RankKey {
  const char* name;
  std::int64_t Ranks::* stored;
  std::optional<std::int64_t> ShardOptions::* asked;
};

constexpr auto kRankKeys =
    std::to_array<RankKey>({{"tp_size", &Ranks::tp_size, &ShardOptions::tp_size},
                            {"tp_rank", &Ranks::tp_rank, &ShardOptions::tp_rank},
                            {"ep_size", &Ranks::ep_size, &ShardOptions::ep_size},
                            {"ep_rank", &Ranks::ep_rank, &ShardOptions::ep_rank}});

using Tensors = std::map<std::string, const Source*>;

Json to_json(const Format& format) {
  const Scheme& scheme = *format.scheme;
  Json json = {{"granularity", name_of(scheme.granularity)},
               {"activations", name_of(scheme.activations)}};
  if (scheme.has_blocks()) json["block"] = {scheme.block.rows, scheme.block.columns};
  if (scheme.activation_scale_ub) json["activation_scale_ub"] = *scheme.activation_scale_ub;
  if (scheme.power_of_two) json["power_of_two"] = true;
  if (scheme.activation_group != 0) json["activation_group"] = scheme.activation_group;
  if (format.shared_scale) json["shared_scale"] = true;
  return json;
}

template <class Enum>
Result<Enum> get_choice(const Json& object, std::string_view key,
                        std::span<const std::string_view> names) {
  KVLANE_ASSIGN(const std::string text, get_text(object, key));
  return choose<Enum>(key, text, names);
}

Result<> read_scheme(const Json& json, Format& format) {
  Scheme& scheme = format.scheme.emplace();
  KVLANE_ASSIGN(scheme.granularity,
                get_choice<Granularity>(json, "granularity", kGranularityNames));
  KVLANE_ASSIGN(scheme.activations,
                get_choice<Activations>(json, "activations", kActivationsNames));
  KVLANE_ASSIGN(const auto block, get_integers(json, "block", 1, kMaxSide));
  if (block.size() == 2) scheme.block = {block[0], block[1]};
  if (const Json& bound = field(json, "activation_scale_ub"); bound.is_number()) {
    scheme.activation_scale_ub = bound.get<float>();
  }
  KVLANE_ASSIGN(scheme.power_of_two, get_flag(json, "power_of_two", false));
  KVLANE_ASSIGN(scheme.activation_group, get_integer(json, "activation_group", 0, kMaxSide, 0));
  KVLANE_ASSIGN(format.shared_scale, get_flag(json, "shared_scale", false));
  format.shared_scale &= scheme.granularity == Granularity::tensor;
  return {};
}

Result<Json> get_object(const Json& metadata, std::string_view key) {
  KVLANE_ASSIGN(const std::string text, get_text(metadata, key));
  return within(key, parse_object(text));
}

Result<Formats> read_formats(const Json& metadata, const std::vector<Module>& modules,
                             const Tensors& tensors) {
  KVLANE_ASSIGN(const Json schemes, get_object(metadata, "schemes"));
  Formats formats{.modules = {},
                  .kv_scales_per_head = field(metadata, "kv_scales") == "head",
                  .kv_scales_announced = metadata.contains("fp8_kv_cache")};
  for (const Module& module : modules) {
    Format& format = formats.modules.emplace_back();
    const auto adopt = [&](std::string_view suffix, DType& dtype) {
      const auto found = tensors.find(module.tensor_name(suffix));
      if (found != tensors.end() && is_wide(found->second->dtype())) dtype = found->second->dtype();
    };
    adopt("weight", format.wide_dtype);
    format.vector_dtype = module.dtype.value_or(format.vector_dtype);
    if (is_wide(format.vector_dtype)) adopt("bias", format.vector_dtype);
    const Json& scheme = field(schemes, module.name);
    if (!scheme.is_null() && !module.is_vector())
      KVLANE_TRY(within(module.name, read_scheme(scheme, format)));
  }
  return formats;
}

template <class Value>
Error differs(std::string_view what, const Value& stored, const Value& asked) {
  return fail(ErrorKind::mismatch, "it was made with {} {}, not {}; load the checkpoint instead",
              what, stored, asked);
}

// Fills in what the caller left open.
Result<> adopt_settings(const Json& metadata, const ShardOptions& options, Request& request) {
  for (const auto& [key, stored, asked] : kRankKeys) {
    KVLANE_ASSIGN(const std::string text, get_text(metadata, key));
    const std::int64_t value = parse_integer<std::int64_t>(text).value_or(-1);
    if ((options.*asked).value_or(value) != value) return differs(key, value, *(options.*asked));
    request.ranks.*stored = value;
  }
  constexpr auto kFp8Names = std::to_array<std::string_view>({"float8_e4m3fn", "float8_e4m3fnuz"});
  KVLANE_ASSIGN(const int fnuz, get_choice<int>(metadata, "fp8_dtype", kFp8Names));
  request.fp8_dtype = fnuz != 0 ? DType::float8_e4m3fnuz : DType::float8_e4m3fn;
  if (options.fp8_dtype.value_or(request.fp8_dtype) != request.fp8_dtype) {
    return differs("fp8_dtype", name(request.fp8_dtype), name(*options.fp8_dtype));
  }
  KVLANE_ASSIGN(const auto layout, get_choice<LayoutKind>(metadata, "layout", kLayoutNames));
  if (request.layout == LayoutKind::automatic && layout == LayoutKind::marlin)
    request.layout = layout;
  if (request.execution == Execution::automatic) {
    KVLANE_ASSIGN(request.execution, get_choice<Execution>(metadata, "execution", kExecutionNames));
  }
  return {};
}

Result<> check_quantization(const Request& request, const Formats& formats) {
  const auto fp8 =
      std::ranges::find_if(formats.modules, [](const Format& f) { return f.scheme.has_value(); });
  if (fp8 == formats.modules.end()) {
    return request.quantize ? differs<std::string_view>("quantization", "none", "fp8") : Result<>();
  }
  const Granularity stored = fp8->scheme->granularity;
  if (request.granularity.value_or(stored) == stored) return {};
  return differs("a scale per", name_of(stored), name_of(*request.granularity));
}

Result<Blueprint> read_blueprint(const Safetensors& file, const Tensors& tensors,
                                 const ShardOptions& options, Request request) {
  const Json metadata = file.metadata;
  if (!metadata.contains(kShardVersionKey)) {
    return invalid("it is no shard file; for a checkpoint, give its folder");
  }
  for (const auto& [key, known] :
       {std::pair(kShardVersionKey, kFormatVersion), {"layout_revision", kLayoutRevision}}) {
    KVLANE_ASSIGN(const std::string found, get_text(metadata, key));
    if (found == known) continue;
    return fail(ErrorKind::unsupported, "its {} is {}, and this kvlane reads {}; upgrade kvlane",
                key, quote(found), known);
  }
  KVLANE_TRY(adopt_settings(metadata, options, request));
  KVLANE_ASSIGN(const Json config, get_object(metadata, "config"));
  KVLANE_ASSIGN(Model model, Model::parse(config));
  model.was_tied = metadata.contains("was_tied");
  model.tower = list_tower(model, file.tensors);
  KVLANE_ASSIGN(const auto modules, split_model(model, request.ranks));
  KVLANE_ASSIGN(const Formats formats, read_formats(metadata, modules, tensors));
  KVLANE_TRY(check_quantization(request, formats));
  KVLANE_ASSIGN(Blueprint blueprint, Blueprint::make(model, modules, formats, request));
  const std::string_view layout = metadata["layout"].get_ref<const std::string&>();
  if (layout != blueprint.target.layout_name())
    return differs("layout", layout, blueprint.target.layout_name());
  return blueprint;
}

Result<> check_tensors(const Blueprint& blueprint, Tensors unclaimed) {
  for (const TensorSpec& spec : blueprint.tensors) {
    const auto node = unclaimed.extract(spec.name);
    if (!node) return fail(ErrorKind::corrupt, "{} is missing", quote(spec.name));
    const Source& source = *node.mapped();
    if (source.dtype_name() == name(spec.dtype) && source.shape() == spec.shape) continue;
    return fail(ErrorKind::corrupt, "{} is {} {}, but its metadata makes it {} {}",
                quote(spec.name), source.dtype_name(), format_shape(source.shape()),
                name(spec.dtype), format_shape(spec.shape));
  }
  if (unclaimed.empty()) return {};
  return fail(ErrorKind::corrupt, "{} is unknown", quote(unclaimed.begin()->first));
}

// A shard that was made for a weight-only path has 0 for the input scales that it was never given.
Result<> check_input_scales(const Blueprint& blueprint, const Tensors& tensors) {
  for (const ShardModule& module : blueprint.modules) {
    if (!blueprint.needs_input_scale(module)) continue;
    const Source& scales = *tensors.at(blueprint.tensors[*module.input_scale].name);
    KVLANE_ASSIGN(const std::vector<float> values, scales.read_floats());
    if (std::ranges::min(values) > 0) continue;
    return fail(ErrorKind::mismatch, "{} lacks a valid scale, so execution must be weight_only",
                scales.label());
  }
  return {};
}

// Renaming onto a device would replace the device, and a checkpoint may be its owner's only copy.
Result<> check_replaceable(const FilePath& path) {
  const bool hides_index =
      path.filename() == "model.safetensors" && is_present(path.native() + ".index.json");
  if (hides_index || path.extension() == ".json")
    return invalid("that name belongs to a checkpoint, which a shard never replaces");
  std::error_code ignored;
  const auto status = std::filesystem::status(path, ignored);
  if (!std::filesystem::exists(status)) return {};
  if (!std::filesystem::is_regular_file(status))
    return invalid("it exists, and is not a regular file");
  const auto old = Safetensors::open(path);
  if (!old || old->metadata.contains(kShardVersionKey)) return {};
  return invalid("it holds a checkpoint's weights, which a shard never replaces");
}

}  // namespace

Result<> write_shard_file(const FilePath& path, const ShardState& shard) {
  KVLANE_TRY(within(printable(path.native()), check_replaceable(path)));
  if (path.filename() == "model.safetensors") {
    log(LogLevel::warning,
        "{}: other programs take a file of this name for a checkpoint, which a shard file is not",
        printable(path.native()));
  }
  const Blueprint& blueprint = shard.blueprint;
  Json schemes = Json::object();
  Json block_sizes = Json::object();
  for (const ShardModule& module : blueprint.modules) {
    if (!module.format.scheme) continue;
    schemes[module.name] = to_json(module.format);
    block_sizes[module.name] = {module.layout.block.rows, module.layout.block.columns};
  }
  const Target& target = blueprint.target;
  Metadata metadata;
  metadata[std::string(kShardVersionKey)] = kFormatVersion;
  for (const RankKey& key : kRankKeys)
    metadata[key.name] = std::to_string(blueprint.ranks.*key.stored);
  metadata["layout"] = target.layout_name();
  metadata["layout_revision"] = kLayoutRevision;
  metadata["execution"] = kExecutionNames.at(static_cast<std::size_t>(target.execution));
  metadata["fp8_dtype"] = name(target.fp8_dtype);
  metadata["kv_scales"] = blueprint.kv_scales_per_head ? "head" : "layer";
  if (blueprint.kv_scales_announced) metadata["fp8_kv_cache"] = "true";
  if (blueprint.model.was_tied) metadata["was_tied"] = "true";
  metadata["block_sizes"] = block_sizes.dump();
  metadata["schemes"] = schemes.dump();
  metadata["config"] = blueprint.model.config;
  metadata["weights_version"] = shard.version;
  return write_safetensors(path, shard.views(), metadata);
}

Result<std::shared_ptr<ShardState>> read_shard_file(const FilePath& path,
                                                    const ShardOptions& options, Request request) {
  KVLANE_ASSIGN(const Safetensors file, Safetensors::open(path));
  const std::string label = printable(path.native());
  Tensors tensors;
  for (const Source& tensor : file.tensors) tensors[tensor.name()] = &tensor;
  KVLANE_ASSIGN(Blueprint blueprint,
                within(label, read_blueprint(file, tensors, options, std::move(request))));
  KVLANE_TRY(within(label, check_tensors(blueprint, tensors)));
  KVLANE_TRY(check_input_scales(blueprint, tensors));
  KVLANE_ASSIGN(const std::string version, get_text(file.metadata, "weights_version", ""));

  KVLANE_ASSIGN(auto shard, ShardState::create(std::move(blueprint), options));
  const auto& specs = shard->blueprint.tensors;
  const auto band_writer = BandWriter::create(shard->storage, shard->threads);
  const auto read = [&](std::optional<TensorId> id) {
    return id ? band_writer->copy_stored(*tensors.at(specs[*id].name), shard->storage.data(*id))
              : Result<>();
  };
  for (const auto& [layer, ids] : shard->blueprint.kv_scales) {
    for (const TensorId id : ids) KVLANE_TRY(read(id));
  }
  const auto& modules = shard->blueprint.modules;
  for (std::int64_t done = 0; const ShardModule& module : modules) {
    for (const auto id : {module.vector, module.weight, module.scale, module.input_scale})
      KVLANE_TRY(read(id));
    if (options.progress && !options.progress(module.name, ++done, std::ssize(modules))) {
      return fail(ErrorKind::cancelled, "the load was cancelled");
    }
  }
  KVLANE_TRY(file.file->check_unchanged());
  shard->health = Health::whole;
  shard->version = options.version.value_or(version);
  return shard;
}

}  // namespace kvlane::weights
