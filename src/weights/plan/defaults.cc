#include "weights/plan/defaults.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/limits.h"
#include "io/json.h"
#include "weights/plan/model.h"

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
  constexpr const char* kHeadSize = "head_dim";
  constexpr std::pair kTied("tie_word_embeddings", 1);
  constexpr std::pair kBiased("attention_bias", 1);
  constexpr std::pair kOneDense("first_k_dense_replace", 1);
  constexpr std::pair kMtp("num_mtp_layers", "num_nextn_predict_layers");
  constexpr std::pair kLocalAsAll("num_local_experts", "num_experts");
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
      {"qwen3_moe", {{kKvHeads, 4}, {"num_experts", 128}}, {kLocalAsAll}},
      {"deepseek_v3", {{"q_lora_rank", 1536}, kShared, kDense}, {kLocalAsRouted, kMtp}},
      {"deepseek_v32", {{"q_lora_rank", 1536}, kShared, kDense}, {kAsRouted, kLocalAsRouted}},
      {"glm_moe_dsa", {{"q_lora_rank", 2048}, kShared, kDense}, {kAsRouted, kLocalAsRouted}},
      {"minimax_m2", {{kKvHeads, 8}, {kHeadSize, 128}}, {kAsLocal}},
      {"minimax_m3_vl_text", {{kKvHeads, 4}, {kHeadSize, 128}}, {kAsLocal}},
      {"ministral", {{kKvHeads, 8}}},
      {"ministral3", {{kKvHeads, 8}, {kHeadSize, 128}}},
      {"mistral3", {kTied}},
      {"smollm3", {{kKvHeads, 4}, kTied}},
      {"olmoe", {}, {kAsLocal}},
      {"granitemoehybrid", {{"shared_intermediate_size", 1024}}},
      {"llama4_text", {{kKvHeads, 8}, {kHeadSize, 128}}},
      {"qwen3_vl_text", {{kKvHeads, 32}}},
      {"qwen3_vl_moe_text", {{kKvHeads, 16}, {"num_experts", 60}}, {kLocalAsAll}},
      {"qwen3_next", {{kKvHeads, 2}, {kHeadSize, 256}, {"num_experts", 512}}},
      {"qwen3_5_text", {{kKvHeads, 4}, {kHeadSize, 256}}},
      {"qwen3_5_moe_text", {{kKvHeads, 2}, {kHeadSize, 256}, {"num_experts", 256}}},
      {"deepseek_v2", {{"q_lora_rank", 1536}, {"n_shared_experts", 2}}, {kAsRouted}},
      {"deepseek_v4", {}, {kLocalAsRouted, {"intermediate_size", "moe_intermediate_size"}}},
      {"glm", {{kKvHeads, 2}, {kHeadSize, 128}, kBiased}},
      {"glm4", {{kKvHeads, 2}, {kHeadSize, 128}, kBiased}},
      {"glm4_moe", {{kKvHeads, 8}, kShared, kOneDense}, {kLocalAsRouted, kMtp}},
      {"glm4_moe_lite", {{"q_lora_rank", 768}, kShared, kOneDense}, {kLocalAsRouted}},
      // Google's own configs leave out even the heads and the vocabulary.
      {"gemma3_text",
       {{"num_attention_heads", 8},
        {kKvHeads, 4},
        {kHeadSize, 256},
        {"vocab_size", 262208},
        kTied}},
      {"gemma4_text",
       {{kKvHeads, 4}, {kHeadSize, 256}, {"hidden_size_per_layer_input", 256}, kTied}},
      {"nemotron_h",
       {{kKvHeads, 8}, {kHeadSize, 128}},
       {kLocalAsRouted, {"attention_head_dim", kHeadSize}}},
      {"mimo_v2_flash", {{kKvHeads, 4}, {kHeadSize, 192}, {"v_head_dim", 128}}, {kLocalAsRouted}},
      {"step3p5",
       {{kKvHeads, 8}, {kHeadSize, 128}},
       {kAsRouted,
        kLocalAsRouted,
        {"moe_num_experts", "n_routed_experts"},
        {"num_attention_groups", kKvHeads},
        {"share_expert_dims", "share_expert_dim"}}},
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

Result<Json> spell_out(const Json& given) {
  KVLANE_ASSIGN(Json config, follow_text(given));
  KVLANE_ASSIGN(const std::string type, get_text(config, "model_type", ""));
  KVLANE_ASSIGN(const std::string text_type, get_text(config, kTextTypeKey, type));
  for (const Reading& reading : readings()) {
    if (reading.model_type != type && reading.model_type != text_type) continue;
    for (const auto& [alias, key] : reading.aliases) {
      if (!field(config, alias).is_null()) config[key] = field(config, alias);
    }
    for (const auto& [key, value] : reading.defaults) config.emplace(key, value);
  }
  if (type == "glm_moe_dsa" && field(config, "indexer_types").is_null()) {
    KVLANE_ASSIGN(config["indexer_types"], list_indexers(config));
  }
  if (const Json& kinds = field(config, "layers_block_type"); kinds.is_array())
    config.emplace("num_hidden_layers", kinds.size());
  return config;
}

}  // namespace kvlane::weights
