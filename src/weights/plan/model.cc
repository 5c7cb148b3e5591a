#include "weights/plan/model.h"

#include <algorithm>
#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/error.h"
#include "core/float_format.h"
#include "core/limits.h"
#include "core/text.h"
#include "io/json.h"

namespace kvlane::weights {
namespace {

const Family* family_of(std::string_view type) {
  const auto found = std::ranges::find_if(families(), [&](const Family& family) {
    return std::ranges::count(family.model_types, type) != 0;
  });
  return found == families().end() ? nullptr : &*found;
}

Result<> find_family(const Json& config, Model& model) {
  KVLANE_ASSIGN(model.type, get_text(config, "model_type", ""));
  KVLANE_ASSIGN(const auto architectures, get_texts(config, "architectures"));
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    if (model.type.empty() && std::ranges::count(architectures, family.architecture) != 0)
      model.type = family.model_types[0];
    known.insert(known.end(), family.model_types.begin(), family.model_types.end());
  }
  if (model.type.empty()) return invalid("model_type is missing");
  KVLANE_ASSIGN(const std::string text_type, get_text(config, kTextTypeKey, model.type));
  model.family = family_of(text_type);
  // A text model that was taken out of its wrapper may keep the wrapper's names.
  model.wrapped = text_type != model.type || text_type.ends_with("_text");
  if (model.family != nullptr) return {};
  for (const Wrapper& wrapper : wrappers()) known.push_back(wrapper.model_type);
  return fail(ErrorKind::unsupported, "model_type {}{} is not supported; these are: {}",
              quote(model.type), text_type == model.type ? "" : " around " + quote(text_type),
              fmt::join(known, ", "));
}

// By these keys, transformers would build a model that the family doesn't describe.
Result<> check_describable(const Json& config, const Family& family) {
  if (!family.takes_per_layer_config && !field(config, "per_layer_config").empty()) {
    return fail(ErrorKind::unsupported,
                "per_layer_config is not supported; all layers must have the same settings");
  }
  if (field(config, "configuration_files").empty()) return {};
  return fail(ErrorKind::unsupported,
              "configuration_files is not supported; copy the file that it means to config.json");
}

// The object that a key's dots lead to, and its name there.
std::pair<const Json&, std::string_view> locate(const Json& config, std::string_view key) {
  const std::size_t dot = key.find('.');
  return {dot == std::string::npos ? config : field(config, key.substr(0, dot)),
          key.substr(dot + 1)};
}

std::pair<std::int64_t, std::int64_t> limits_of(const Key& key) {
  const auto among = [&](std::initializer_list<Dim> dims) {
    return std::ranges::count(dims, key.dim) != 0;
  };
  const std::int64_t least = key.fallback ? 0 : 1;
  if (among({&Dims::sparse_period, &Dims::sparse_step, &Dims::attention_step}))
    return {1, kMaxLayers};
  if (among({&Dims::layers, &Dims::extra_layers})) return {least, kMaxLayers};
  if (among({&Dims::heads, &Dims::kv_heads, &Dims::other_heads, &Dims::other_kv_heads}))
    return {least, kMaxHeads};
  return {least, among({&Dims::experts, &Dims::shared_experts}) ? kMaxExperts : kMaxSide};
}

// With `only_present`, no key is needed.
Result<> read_keys(const Json& config, const Family& family, bool only_present, Dims& dims) {
  for (const Key& key : family.keys) {
    const auto [object, name] = locate(config, key.name);
    if (name.empty() || ((key.fallback || only_present) && field(object, name).is_null())) continue;
    if (key.is_flag) {
      KVLANE_ASSIGN(dims.*key.dim, get_flag(object, name, false));
    } else {
      const auto [least, most] = limits_of(key);
      KVLANE_ASSIGN(dims.*key.dim, get_integer(object, name, least, most));
    }
  }
  return {};
}

Result<Dims> complete(Dims dims) {
  if (dims.kv_heads == 0) dims.kv_heads = dims.heads;
  if (dims.heads % dims.kv_heads != 0) {
    return invalid("num_attention_heads, {}, is no multiple of num_key_value_heads, {}", dims.heads,
                   dims.kv_heads);
  }
  if (dims.head_size == 0) dims.head_size = dims.hidden / dims.heads;
  if (dims.value_size == 0) dims.value_size = dims.head_size;
  dims.shared_width += dims.shared_experts * dims.expert_width;
  dims.layer_inputs = dims.layers * dims.layer_input;
  if (dims.experts == 0) dims.sparse = 0;
  return dims;
}

// From a list, or from a string such as "3,4,5".
Result<> mark_numbered(const Json& object, std::string_view key, Dim dim,
                       std::vector<Dims>& layers) {
  Json list = field(object, key);
  if (list.is_string()) {
    const Json parsed = Json::parse("[" + list.get<std::string>() + "]", nullptr, false);
    if (parsed.is_array()) list = parsed;
  }
  KVLANE_ASSIGN(const auto numbers, get_integers(Json{{key, list}}, key, 0, kMaxLayers));
  for (Dims& layer : layers) layer.*dim = std::ranges::count(numbers, layer.layer) != 0 ? 1 : 0;
  return {};
}

Result<> mark_listed(const Json& listed, const Rule& rule, std::vector<Dims>& layers) {
  std::vector<std::string> words;
  if (listed.is_string()) {
    for (const char letter : listed.get_ref<const std::string&>()) words.emplace_back(1, letter);
  } else if (listed.is_array()) {
    for (const Json& word : listed)
      words.push_back(word.is_string() ? word.get<std::string>() : word.dump());
  } else {
    return invalid("{} must be a list, not {}", rule.key, excerpt(listed));
  }
  if (words.empty()) return {};
  if (words.size() < layers.size())
    return invalid("{} lists {} layers of {}", rule.key, words.size(), layers.size());
  for (Dims& layer : layers) {
    const std::string& word = words[layer.layer];
    const auto known =
        std::ranges::find(rule.words, word, &decltype(rule.words)::value_type::first);
    if (known == rule.words.end()) {
      return fail(ErrorKind::unsupported, "{} has {}, which is not supported; these are: {}",
                  rule.key, quote(word), fmt::join(std::views::keys(rule.words), ", "));
    }
    layer.*rule.dim = known->second;
  }
  return {};
}

Result<> apply_rule(const Json& config, const Rule& rule, std::vector<Dims>& layers) {
  if (rule.value) {
    for (Dims& layer : layers) layer.*rule.dim = rule.value(layer);
    return {};
  }
  const auto [object, name] = locate(config, rule.key);
  if (field(object, name).is_null()) return {};
  return rule.words.empty() ? mark_numbered(object, name, rule.dim, layers)
                            : mark_listed(field(object, name), rule, layers);
}

Result<> read_sizes(const Json& config, Model& model) {
  const Family& family = *model.family;
  const Json& overrides = field(config, "per_layer_config");
  Dims dims{.per_layer_config = overrides.is_null() ? 0 : 1};
  for (const Key& key : family.keys) dims.*key.dim = key.fallback.value_or(0);
  KVLANE_TRY(read_keys(config, family, /*only_present=*/false, dims));
  KVLANE_ASSIGN(model.dims, complete(dims));
  for (; dims.layer < dims.layers; ++dims.layer) model.layers.push_back(dims);
  for (const Rule& rule : family.rules) KVLANE_TRY(apply_rule(config, rule, model.layers));
  for (const auto& [number, keys] : overrides.items()) {
    const std::int64_t layer = parse_integer<std::int64_t>(number).value_or(-1);
    KVLANE_TRY(check_range("a layer in per_layer_config", layer, 0, dims.layers - 1));
    KVLANE_TRY(within("per_layer_config",
                      read_keys(keys, family, /*only_present=*/true, model.layers[layer])));
  }
  for (Dims& layer : model.layers) {
    KVLANE_ASSIGN(layer, complete(layer));
  }
  return {};
}

std::string with_flag(const std::string& config, std::string_view key, bool value) {
  Json json = Json::parse(config);
  json[key] = value;
  return json.dump();
}

Result<DType> read_dtype(const Json& config) {
  KVLANE_ASSIGN(const std::string older, get_text(config, "torch_dtype", ""));
  KVLANE_ASSIGN(const std::string text, get_text(config, "dtype", older));
  // Some FP8 checkpoints name FP8 here, and some configs "auto".
  const auto dtype = parse_dtype(text.substr(text.find('.') + 1));
  return dtype && is_wide(*dtype) ? *dtype : DType::bfloat16;
}

}  // namespace

Result<Json> follow_text(const Json& config) {
  KVLANE_ASSIGN(const std::string type, get_text(config, "model_type", ""));
  const Json& text = field(config, "text_config");
  const auto listed = std::ranges::find(wrappers(), type, &Wrapper::model_type);
  if (type.empty() || family_of(type) != nullptr || config.contains(kTextTypeKey) ||
      (listed == wrappers().end() && !text.is_object())) {
    return config;
  }
  const Wrapper wrapper = listed == wrappers().end() ? Wrapper{type, type, true} : *listed;
  Json flat = text.is_object() ? text : config;
  KVLANE_ASSIGN(const std::string own_type, get_text(text, "model_type", wrapper.text_type));
  flat[kTextTypeKey] = wrapper.any_text ? own_type : wrapper.text_type;
  const auto take = [&](std::string_view key) {
    if (!field(config, key).is_null()) flat[key] = field(config, key);
  };
  take("model_type");
  take("configuration_files");
  if (!wrapper.text_ties) take("tie_word_embeddings");
  if (field(flat, "dtype").is_null() && field(flat, "torch_dtype").is_null()) {
    take("dtype");
    take("torch_dtype");
  }
  return flat;
}

Result<Model> Model::parse(const Json& config) {
  KVLANE_ASSIGN(Json text, follow_text(config));
  Model model;
  KVLANE_TRY(find_family(text, model));
  KVLANE_TRY(check_describable(text, *model.family));
  KVLANE_TRY(read_sizes(text, model));
  KVLANE_ASSIGN(model.dtype, read_dtype(text));
  if (model.wrapped) model.prefixes = wrapper_prefixes();
  const Renames& own = model.family->prefixes;
  model.prefixes.insert(model.prefixes.end(), own.begin(), own.end());
  text.erase("quantization_config");
  text.erase("compression_config");
  model.config = text.dump();
  return model;
}

void Model::untie() {
  dims.tied = 0;
  was_tied = true;
  config = with_flag(config, "tie_word_embeddings", false);
}

void Model::untranspose() {
  dims.transposed = 0;
  config = with_flag(config, kTransposedKey, false);
}

}  // namespace kvlane::weights
