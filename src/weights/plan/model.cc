#include "weights/plan/model.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/error.h"
#include "core/float_format.h"
#include "core/limits.h"
#include "core/text.h"
#include "io/json.h"

namespace kvlane::weights {
namespace {

Result<> find_family(const Json& config, Model& model) {
  KVLANE_ASSIGN(model.type, get_text(config, "model_type", ""));
  KVLANE_ASSIGN(const auto architectures, get_texts(config, "architectures"));
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    if (model.type.empty() && std::ranges::count(architectures, family.architecture) != 0) {
      model.type = family.model_types[0];
    }
    if (std::ranges::count(family.model_types, model.type) != 0) {
      model.family = &family;
      return {};
    }
    known.insert(known.end(), family.model_types.begin(), family.model_types.end());
  }
  if (model.type.empty()) return invalid("model_type is missing");
  return fail(ErrorKind::unsupported, "model_type {} is not supported; these are: {}",
              quote(model.type), fmt::join(known, ", "));
}

std::int64_t limit_of(Dim dim) {
  if (dim == &Dims::layers || dim == &Dims::extra_layers) return kMaxLayers;
  if (dim == &Dims::heads || dim == &Dims::kv_heads) return kMaxHeads;
  return dim == &Dims::experts || dim == &Dims::shared_experts ? kMaxExperts : kMaxSide;
}

Result<Dims> read_dims(const Json& config, const Family& family) {
  Dims dims;
  for (const Key& key : family.keys) dims.*key.dim = key.fallback.value_or(0);
  for (const Key& key : family.keys) {
    if (key.name.empty() || (key.fallback && field(config, key.name).is_null())) continue;
    if (key.is_flag) {
      KVLANE_ASSIGN(dims.*key.dim, get_flag(config, key.name, false));
    } else {
      KVLANE_ASSIGN(dims.*key.dim,
                    get_integer(config, key.name, key.fallback ? 0 : 1, limit_of(key.dim)));
    }
  }
  if (dims.kv_heads == 0) dims.kv_heads = dims.heads;
  if (dims.heads % dims.kv_heads != 0) {
    return invalid("num_attention_heads, {}, is no multiple of num_key_value_heads, {}", dims.heads,
                   dims.kv_heads);
  }
  if (dims.head_size == 0) dims.head_size = dims.hidden / dims.heads;
  dims.shared_width += dims.shared_experts * dims.expert_width;
  dims.untied = 1 - dims.tied;
  dims.full_q = dims.q_rank == 0 ? 1 : 0;
  dims.query_size = dims.nope_size + dims.rope_size;
  dims.latent_size = dims.kv_rank + dims.rope_size;
  dims.expanded_size = dims.nope_size + dims.value_size;
  return dims;
}

// Where the config lists each layer's kind under `key`, sets `layers` to which are of `kind`.
Result<> read_kinds(const Json& config, std::string_view key, std::string_view kind,
                    std::vector<bool>& layers) {
  KVLANE_ASSIGN(const auto kinds, get_texts(config, key));
  if (kinds.empty()) return {};
  if (kinds.size() < layers.size()) {
    return invalid("{} lists {} layers of {}", key, kinds.size(), layers.size());
  }
  for (std::size_t i = 0; i < layers.size(); ++i) layers[i] = kinds[i] == kind;
  return {};
}

Result<> read_layers(const Json& config, Model& model) {
  const Dims& dims = model.dims;
  model.sparse.assign(dims.layers, dims.experts > 0);
  model.indexed.assign(dims.layers, dims.index_heads > 0);
  if (dims.index_heads > 0) KVLANE_TRY(read_kinds(config, "indexer_types", "full", model.indexed));
  if (dims.experts == 0 || model.family->dense.empty()) return {};
  KVLANE_ASSIGN(const auto dense, get_integers(config, "mlp_only_layers", 0, kMaxLayers));
  KVLANE_TRY(check_range("moe_layer_freq", dims.sparse_period, 1, kMaxLayers));
  KVLANE_TRY(check_range("decoder_sparse_step", dims.sparse_step, 1, kMaxLayers));
  for (std::int64_t i = 0; i < dims.layers; ++i) {
    model.sparse[i] = i >= dims.dense_layers && i % dims.sparse_period == 0 &&
                      (i + 1) % dims.sparse_step == 0 && std::ranges::count(dense, i) == 0;
  }
  return read_kinds(config, "mlp_layer_types", "sparse", model.sparse);
}

Result<DType> read_dtype(const Json& config) {
  KVLANE_ASSIGN(const std::string older, get_text(config, "torch_dtype", ""));
  KVLANE_ASSIGN(const std::string text, get_text(config, "dtype", older));
  // Some FP8 checkpoints name FP8 here, and some configs "auto".
  const auto dtype = parse_dtype(text.substr(text.find('.') + 1));
  return dtype && is_wide(*dtype) ? *dtype : DType::bfloat16;
}

}  // namespace

Result<Model> Model::parse(const Json& config) {
  Model model;
  KVLANE_TRY(find_family(config, model));
  KVLANE_ASSIGN(model.dims, read_dims(config, *model.family));
  KVLANE_TRY(read_layers(config, model));
  KVLANE_ASSIGN(model.dtype, read_dtype(config));
  Json rest = config;
  rest.erase("quantization_config");
  rest.erase("compression_config");
  model.config = rest.dump();
  return model;
}

void Model::untie() {
  dims.tied = 0;
  dims.untied = 1;
  was_tied = true;
  Json json = Json::parse(config);
  json["tie_word_embeddings"] = false;
  config = json.dump();
}

}  // namespace kvlane::weights
