#include "weights/plan/defaults.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/limits.h"
#include "io/json.h"

namespace kvlane::weights {
namespace {

struct Reading {
  std::string_view model_type;
  // For keys that are absent, and not null. Only those that differ from a Key's fallback.
  std::vector<std::pair<const char*, int>> defaults;
  // Another spelling, and the key that it overrides.
  std::vector<std::pair<const char*, const char*>> aliases{};
};

const std::vector<Reading>& readings() {
  constexpr const char* kKvHeads = "num_key_value_heads";
  constexpr std::pair kShared("n_shared_experts", 1);
  constexpr std::pair kDense("first_k_dense_replace", 3);
  constexpr std::pair kAsLocal("num_experts", "num_local_experts");
  constexpr std::pair kAsRouted("num_experts", "n_routed_experts");
  constexpr std::pair kLocalAsRouted("num_local_experts", "n_routed_experts");
  static const std::vector<Reading> all = {
      {"mistral", {{kKvHeads, 8}}},
      {"qwen2", {{kKvHeads, 32}}},
      {"qwen3", {{kKvHeads, 32}}},
      {"mixtral", {{kKvHeads, 8}}, {kAsLocal}},
      {"qwen2_moe", {{kKvHeads, 16}, {"num_experts", 60}}},
      {"qwen3_moe", {{kKvHeads, 4}, {"num_experts", 128}}, {{"num_local_experts", "num_experts"}}},
      {"deepseek_v3",
       {{"q_lora_rank", 1536}, kShared, kDense},
       {kLocalAsRouted, {"num_mtp_layers", "num_nextn_predict_layers"}}},
      {"deepseek_v32", {{"q_lora_rank", 1536}, kShared, kDense}, {kAsRouted, kLocalAsRouted}},
      {"glm_moe_dsa", {{"q_lora_rank", 2048}, kShared, kDense}, {kAsRouted, kLocalAsRouted}},
      {"minimax_m2", {{kKvHeads, 8}, {"head_dim", 128}}, {kAsLocal}},
  };
  return all;
}

// A layer has an indexer of its own ("full"), or takes the choice of the one before ("shared").
Result<Json> list_indexers(const Json& config) {
  const Json& pattern = field(config, "index_topk_pattern");
  if (pattern.is_array()) return pattern;
  Json kinds = Json::array();
  if (!pattern.is_null()) {
    KVLANE_ASSIGN(const std::string letters, get_text(config, "index_topk_pattern"));
    if (letters.find_first_not_of("FS") != std::string::npos)
      return invalid("index_topk_pattern must be of F and S, not {}", excerpt(pattern));
    for (const char letter : letters) kinds.push_back(letter == 'F' ? "full" : "shared");
    return kinds;
  }
  KVLANE_ASSIGN(const auto layers, get_integer(config, "num_hidden_layers", 1, kMaxLayers));
  KVLANE_ASSIGN(const auto period, get_integer(config, "index_topk_freq", 0, kMaxLayers, 1));
  KVLANE_ASSIGN(const auto offset, get_integer(config, "index_skip_topk_offset", 0, kMaxLayers, 2));
  for (std::int64_t i = 0; i < layers; ++i)
    kinds.push_back(period <= 1 || i < offset || (i + 1 - offset) % period == 0 ? "full"
                                                                                : "shared");
  return kinds;
}

}  // namespace

Result<Json> spell_out(Json config) {
  KVLANE_ASSIGN(const std::string type, get_text(config, "model_type", ""));
  const auto reading = std::ranges::find(readings(), type, &Reading::model_type);
  if (reading == readings().end()) return config;
  for (const auto& [alias, key] : reading->aliases) {
    if (!field(config, alias).is_null()) config[key] = field(config, alias);
  }
  for (const auto& [key, value] : reading->defaults) config.emplace(key, value);
  if (type == "glm_moe_dsa" && field(config, "indexer_types").is_null()) {
    KVLANE_ASSIGN(config["indexer_types"], list_indexers(config));
  }
  return config;
}

Result<> check_describable(const Json& config) {
  for (const auto& [key, reason] :
       {std::pair("per_layer_config", "all layers must have the same settings"),
        {"configuration_files", "copy the file that it means to config.json"}}) {
    if (!field(config, key).empty())
      return fail(ErrorKind::unsupported, "{} is not supported; {}", key, reason);
  }
  return {};
}

}  // namespace kvlane::weights
