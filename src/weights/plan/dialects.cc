#include "weights/plan/dialects.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <limits>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "io/json.h"
#include "weights/plan/model.h"

namespace kvlane::weights {
namespace {

constexpr std::string_view kSideFile = "hf_quant_config.json";
constexpr float kFbgemmBound = 1200;  // What transformers takes when the config gives none.

// Lower case, and empty if absent.
Result<std::string> get_word(const Json& object, std::string_view key) {
  KVLANE_ASSIGN(std::string word, get_text(object, key, ""));
  for (char& c : word) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return word;
}

Error refuse(const Json& object, std::string_view key, std::string_view instead) {
  return fail(ErrorKind::unsupported, "{} {} is not supported; kvlane reads {}", key,
              excerpt(field(object, key)), instead);
}

// Fails unless the key is absent or among `words`.
Result<std::string> expect(const Json& object, std::string_view key,
                           std::initializer_list<std::string_view> words) {
  KVLANE_ASSIGN(std::string word, get_word(object, key));
  if (word.empty() || std::ranges::count(words, word) != 0) return word;
  return refuse(object, key, fmt::format("{}", fmt::join(words, ", ")));
}

// From [128, 128] or "128x128". An absent key changes nothing.
Result<> read_block(const Json& object, std::string_view key, Scheme& scheme) {
  const Json& value = field(object, key);
  if (value.is_null()) return {};
  std::vector<std::int64_t> sides;
  if (value.is_string()) {
    const std::string_view text = value.get_ref<const std::string&>();
    const std::size_t cross = text.find('x');
    sides = {parse_integer<std::int64_t>(text.substr(0, cross)).value_or(0),
             parse_integer<std::int64_t>(text.substr(cross + 1)).value_or(0)};
  } else {
    KVLANE_ASSIGN(sides, get_integers(object, key, 1, kMaxSide));
  }
  if (sides.size() != 2 || std::ranges::min(sides) < 1 || std::ranges::max(sides) > kMaxSide) {
    return invalid("{} must be two sizes, not {}", key, excerpt(value));
  }
  scheme.granularity = Granularity::block;
  scheme.block = {sides[0], sides[1]};
  return {};
}

Result<> apply_to_all(const Scheme& scheme, Declared& declared) {
  declared.groups.push_back({{}, scheme});
  return declared.groups.back().targets.add({"Linear"});
}

// One of compressed-tensors' descriptions of weights, activations or a cache.
Result<> check_fp8(const Json& arguments) {
  if (!arguments.is_object()) return invalid("it must be an object, not {}", excerpt(arguments));
  KVLANE_ASSIGN(const std::string type, get_text(arguments, "type", "int"));
  KVLANE_ASSIGN(const std::int64_t bits, get_integer(arguments, "num_bits", 1, 64, 8));
  if (type != "float" || bits != 8) {
    return fail(ErrorKind::unsupported, "{}{} is not supported; kvlane reads FP8", printable(type),
                bits);
  }
  KVLANE_ASSIGN(const bool symmetric, get_flag(arguments, "symmetric", true));
  if (!symmetric) return refuse(arguments, "symmetric", "scales without zero points");
  return {};
}

Result<> read_kv_scheme(const Json& json, std::string_view key, Declared& declared) {
  const Json& scheme = field(json, key);
  if (scheme.is_string()) {
    KVLANE_ASSIGN(const auto word, expect(json, key, {"fp8", "fp8_e4m3", "static", "none"}));
    declared.kv_scales = !word.empty() && word != "none";
  } else if (!scheme.is_null()) {
    KVLANE_TRY(within(key, check_fp8(scheme)));
    declared.kv_scales = field(scheme, "dynamic") != true;
    declared.kv_scales_per_head = field(scheme, "strategy") == "attn_head";
  }
  return {};
}

Result<> read_fp8(const Json& json, Declared& declared) {
  KVLANE_TRY(expect(json, "fmt", {"e4m3", "e4m3fn", "float8_e4m3fn"}));
  KVLANE_ASSIGN(const auto inputs, expect(json, "activation_scheme", {"dynamic", "static"}));
  KVLANE_ASSIGN(const auto scales, expect(json, "scale_fmt", {"ue8m0", "float", "float32"}));
  Scheme scheme{.activations = inputs == "static" ? Activations::fixed : Activations::dynamic,
                .power_of_two = scales == "ue8m0"};
  KVLANE_TRY(read_block(json, "weight_block_size", scheme));
  // The dialect has no key for it. Its authors, and every engine, scale a block's inputs together.
  if (scheme.has_blocks()) scheme.activation_group = scheme.block.columns;
  KVLANE_ASSIGN(const bool dequantize, get_flag(json, "dequantize", false));
  if (dequantize) scheme.activations = Activations::wide;
  if (!field(json, "modules_to_convert").empty())
    return refuse(json, "modules_to_convert", "wide embeddings");
  return apply_to_all(scheme, declared);
}

Result<> read_mxfp8(const Json& json, Declared& declared) {
  KVLANE_TRY(expect(json, "activation_scheme", {"dynamic"}));
  KVLANE_TRY(expect(json, "moe_quant_algo", {"mxfp8"}));
  return apply_to_all(Scheme::usual(Granularity::group), declared);
}

Result<> read_fbgemm(const Json& json, Declared& declared) {
  const Json& bound = field(json, "activation_scale_ub");
  if (!bound.is_null() && (!bound.is_number() || bound <= 0)) {
    return invalid("activation_scale_ub must be a number above 0, not {}", excerpt(bound));
  }
  const double value = bound.is_null() ? kFbgemmBound : bound.get<double>();
  Scheme scheme{.granularity = Granularity::channel};
  if (value < std::numeric_limits<float>::max()) scheme.activation_scale_ub = value;
  return apply_to_all(scheme, declared);
}

// Nothing for wide weights.
Result<std::optional<Scheme>> read_algorithm(const Json& json) {
  KVLANE_ASSIGN(const auto algorithm, expect(json, "quant_algo",
                                             {"fp8", "fp8_per_channel_per_token", "fp8_pb_wo",
                                              "fp8_block_scales", "mxfp8", "none"}));
  std::optional<Scheme> scheme;
  if (algorithm == "fp8") scheme = Scheme{.activations = Activations::fixed};
  if (algorithm == "fp8_per_channel_per_token") scheme = Scheme::usual(Granularity::channel);
  if (algorithm == "fp8_pb_wo")
    scheme = Scheme{.granularity = Granularity::block, .activations = Activations::wide};
  if (algorithm == "fp8_block_scales")
    scheme = Scheme{.granularity = Granularity::block, .activation_group = Block().columns};
  if (algorithm == "mxfp8") scheme = Scheme::usual(Granularity::group);
  return scheme;
}

Result<> read_modelopt(const Json& json, Declared& declared) {
  KVLANE_TRY(read_kv_scheme(json, "kv_cache_quant_algo", declared));
  if (get_word(json, "quant_algo").value_or("") != "mixed_precision") {
    KVLANE_ASSIGN(const auto scheme, read_algorithm(json));
    return scheme ? apply_to_all(*scheme, declared) : Result<>();
  }
  const Json& layers = field(json, "quantized_layers");
  if (!layers.is_object() || layers.empty())
    return invalid("quant_algo is MIXED_PRECISION, but quantized_layers names no module");
  for (const auto& [name, layer] : layers.items()) {
    KVLANE_ASSIGN(const auto scheme, within(printable(name), read_algorithm(layer)));
    auto group = std::ranges::find(declared.groups, scheme, &Declared::Group::scheme);
    if (group == declared.groups.end()) group = declared.groups.insert(group, {{}, scheme});
    KVLANE_TRY(group->targets.add({name}));
  }
  return {};
}

// `format` is the group's own, or else the config's.
Result<Scheme> read_weights(const Json& weights, std::string_view format) {
  KVLANE_TRY(within("weights", check_fp8(weights)));
  KVLANE_ASSIGN(const auto strategy,
                expect(weights, "strategy", {"tensor", "channel", "block", "group"}));
  if (strategy == "group") {
    KVLANE_ASSIGN(const std::string scales, get_word(weights, "scale_dtype"));
    const bool exponents =
        format == "mxfp8-quantized" || scales.ends_with("uint8") || scales.ends_with("e8m0fnu");
    if (exponents && field(weights, "group_size") == kMxGroup)
      return Scheme::usual(Granularity::group);
    return refuse(weights, "strategy", "groups only as MXFP8, with E8M0 scales for 32 columns");
  }
  Scheme scheme;
  if (strategy == "channel") scheme.granularity = Granularity::channel;
  if (strategy == "block") scheme.granularity = Granularity::block;
  if (strategy.empty() || strategy == "block")
    KVLANE_TRY(read_block(weights, "block_structure", scheme));
  return scheme;
}

Result<std::string> read_format(const Json& json) {
  return expect(
      json, "format",
      {"float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision", "dense"});
}

Result<Scheme> read_group(const Json& group, const Json& config) {
  KVLANE_ASSIGN(const auto format,
                get_word(field(group, "format").is_null() ? config : group, "format"));
  KVLANE_ASSIGN(Scheme scheme, read_weights(field(group, "weights"), format));
  KVLANE_TRY(read_format(group));
  scheme.activations = Activations::wide;
  scheme.activation_group = 0;
  const Json& inputs = field(group, "input_activations");
  if (inputs.is_null()) return scheme;
  KVLANE_TRY(within("input_activations", check_fp8(inputs)));
  KVLANE_ASSIGN(const bool dynamic, get_flag(inputs, "dynamic", false));
  KVLANE_ASSIGN(
      const auto scaled_per,
      within("input_activations", dynamic ? expect(inputs, "strategy", {"token", "group", "tensor"})
                                          : expect(inputs, "strategy", {"tensor"})));
  if (dynamic && scaled_per == "tensor") {
    log(LogLevel::warning,
        "input_activations has a dynamic scale per tensor, and kvlane's arithmetic has one per "
        "token");
  }
  if (scaled_per == "group") {
    KVLANE_ASSIGN(scheme.activation_group,
                  within("input_activations",
                         get_integer(inputs, "group_size", 1, kMaxSide, scheme.block.columns)));
  }
  scheme.activations = dynamic ? Activations::dynamic : Activations::fixed;
  return scheme;
}

Result<> read_compressed_tensors(const Json& json, Declared& declared) {
  for (const auto& [name, group] : field(json, "config_groups").items()) {
    if (!group.is_object()) return invalid("config_groups holds {}, not a group", excerpt(group));
    const bool has_weights = !field(group, "weights").is_null();
    // Configs use these to describe the KV cache's scales, which load all the same.
    for (const std::string_view key : {"output_activations", "input_activations"}) {
      if (field(group, key).is_null() || (has_weights && key == "input_activations")) continue;
      log(LogLevel::warning, "config_groups: {} has {}, which kvlane's arithmetic leaves wide",
          quote(name), key);
    }
    if (!has_weights) continue;
    KVLANE_ASSIGN(const auto targets, get_texts(group, "targets"));
    const Json& bits = field(group["weights"], "num_bits");
    if (field(group["weights"], "type") == "float" && (bits == 16 || bits == 32)) {
      declared.groups.push_back({});
    } else {
      KVLANE_ASSIGN(const Scheme scheme, within(printable(name), read_group(group, json)));
      declared.groups.push_back({{}, scheme});
    }
    Declared::Group& added = declared.groups.back();
    KVLANE_TRY(added.targets.add(targets.empty() ? std::vector<std::string>{"Linear"} : targets));
  }
  KVLANE_ASSIGN(declared.shared_scales, get_flag(json, kSharedScalesKey, false));
  KVLANE_TRY(read_format(json));
  KVLANE_TRY(
      within("sparsity_config", expect(field(json, "sparsity_config"), "format", {"dense"})));
  if (field(json, "transform_config").empty()) return {};
  return refuse(json, "transform_config", "weights without transforms");
}

struct Dialect {
  std::string_view name;
  std::string_view telltale;  // A key that stands in for a missing quant_method.
  Result<> (*read)(const Json&, Declared&);
};

constexpr auto kDialects = std::to_array<Dialect>({
    {"modelopt", "quant_algo", read_modelopt},
    {"compressed-tensors", "config_groups", read_compressed_tensors},
    {"fbgemm_fp8", "activation_scale_ub", read_fbgemm},
    {"fp8", "activation_scheme", read_fp8},
    {"fp8", "weight_block_size", read_fp8},
    {"mxfp8", "moe_quant_algo", read_mxfp8},
});

Result<Declared> read_section(const Json& outer) {
  if (!outer.is_object()) return invalid("quantization_config is {}", excerpt(outer));
  const Json& json = field(outer, "quantization").is_object() ? outer["quantization"] : outer;
  KVLANE_ASSIGN(std::string method, get_word(outer, "quant_method"));
  if (method == "compressed_tensors") method = "compressed-tensors";
  if (method.starts_with("modelopt")) method = "modelopt";
  const auto* dialect = std::ranges::find_if(kDialects, [&](const Dialect& candidate) {
    return method.empty() ? json.contains(candidate.telltale) : method == candidate.name;
  });
  if (dialect == kDialects.end()) {
    return refuse(outer, "quant_method", "fp8, mxfp8, compressed-tensors, fbgemm_fp8 and modelopt");
  }
  Declared declared;
  declared.dialect = dialect->name;
  KVLANE_TRY(dialect->read(json, declared));
  KVLANE_TRY(read_kv_scheme(json, "kv_cache_scheme", declared));
  for (const auto* key :
       {"ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules"}) {
    KVLANE_ASSIGN(const auto entries, get_texts(json, key));
    KVLANE_TRY(within(key, declared.ignore.add(entries)));
  }
  // transformers reads these as regular expressions. One that is none, such as a glob, stays as it
  // is.
  for (const std::string& entry :
       get_texts(json, "modules_to_not_convert").value_or(std::vector<std::string>())) {
    if (entry.starts_with(".*") || entry.find_first_of("\\(|^$+") != std::string::npos)
      std::ignore = declared.ignore.add({"re:" + entry});
  }
  return declared;
}

const Json& find_section(const Json& config) {
  const Json& section = field(config, "quantization_config");
  if (!section.is_null()) return section;
  const Json& nested = field(field(config, "text_config"), "quantization_config");
  return nested.is_null() ? field(config, "compression_config") : nested;
}

}  // namespace

const Declared::Group* Declared::group_of(std::span<const std::string> names) const {
  const Group* found = nullptr;
  std::optional<NameList::Match> best;
  for (const Group& group : groups) {
    for (const std::string& name : names) {
      const auto match = group.targets.closest(name);
      if (!match || (best && *best <= *match)) continue;
      best = match;
      found = &group;
    }
  }
  return found;
}

bool Declared::singles_out(const std::string& name) const {
  return std::ranges::any_of(groups, [&](const Group& group) {
    const auto match = group.targets.closest(name);
    return match && match->second != "Linear";
  });
}

bool Declared::quantizes_head() const {
  const auto names_head = [](const Group& group) {
    return group.scheme && group.targets.matches("lm_head");
  };
  return (dialect == "compressed-tensors" || singles_out("lm_head")) &&
         !ignore.matches("lm_head") && std::ranges::any_of(groups, names_head);
}

Result<Declared> Declared::read(const Json& config, const FilePath& folder) {
  const std::string label = printable((folder / "config.json").native());
  KVLANE_TRY(within(label, expect(config, "expert_dtype", {"fp8", "bf16", "bfloat16"})));
  const Json& section = find_section(config);
  const bool defers = field(section, "quant_method") == "modelopt" &&
                      !section.contains("quant_algo") && !section.contains("quantization");
  if ((section.empty() || defers) && is_present(folder / kSideFile)) {
    KVLANE_ASSIGN(const Json side, read_object(folder / kSideFile));
    return within(printable((folder / kSideFile).native()), read_section(side));
  }
  if (section.empty()) return Declared{};
  return within(label, read_section(section));
}

}  // namespace kvlane::weights
