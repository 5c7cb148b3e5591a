#include "weights/plan/families.h"

namespace kvlane::weights {
namespace {

using Keys = std::vector<Key>;

template <class T>
std::vector<T> operator+(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

constexpr Size kHidden{&Dims::hidden};
constexpr Size kQueries{&Dims::heads, &Dims::head_size};
constexpr Size kKeys{&Dims::kv_heads, &Dims::head_size};

Key flag(Dim dim, std::string_view name, bool fallback = false) {
  return {dim, name, fallback, true};
}

// A module of one member.
ModuleSpec matrix(std::string_view name, Role role, Split split, Size rows, Size columns,
                  Dim bias = nullptr) {
  return {name, role, split, {{name, rows}}, columns, bias};
}

ModuleSpec linear(std::string_view name, Split split, Size rows, Size columns, Dim bias = nullptr) {
  return matrix(name, Role::linear, split, rows, columns, bias);
}

ModuleSpec router(std::string_view name, Size rows) {
  return matrix(name, Role::sensitive, Split::none, rows, kHidden);
}

ModuleSpec vector(std::string_view name, Size size, Split split = Split::none) {
  return matrix(name, Role::vector, split, size, {});
}

Specs when(Dim condition, Specs specs) {
  for (ModuleSpec& spec : specs) spec.when = condition;
  return specs;
}

struct MlpNames {
  std::string_view gate_up, gate, up, down;
};

Specs mlp(const MlpNames& names, Size width) {
  return {{names.gate_up,
           Role::linear,
           Split::rows,
           {{names.gate, width}, {names.up, width}},
           kHidden,
           &Dims::mlp_bias},
          linear(names.down, Split::columns, kHidden, width, &Dims::mlp_bias)};
}

Specs experts(std::string_view gate, std::string_view up, std::string_view down) {
  Specs specs = mlp({"mlp.experts.w13", gate, up, down}, {&Dims::expert_width});
  specs[0].stacked_name = "mlp.experts.gate_up_proj";
  specs[1].stacked_name = "mlp.experts.down_proj";
  specs[1].name = "mlp.experts.w2";
  return specs;
}

ModuleSpec in_float32(ModuleSpec spec) {
  spec.float32 = true;
  return spec;
}

Specs router_bias(std::string_view name) {
  return when(&Dims::router_bias, {in_float32(vector(name, {&Dims::experts}))});
}

Specs norms() {
  return {vector("input_layernorm.weight", kHidden),
          vector("post_attention_layernorm.weight", kHidden)};
}

Specs grouped_attention() {
  return norms() +
         Specs{{"self_attn.qkv_proj",
                Role::linear,
                Split::rows,
                {{"self_attn.q_proj", kQueries},
                 {"self_attn.k_proj", kKeys},
                 {"self_attn.v_proj", kKeys}},
                kHidden,
                &Dims::qkv_bias},
               linear("self_attn.o_proj", Split::columns, kHidden, kQueries, &Dims::output_bias)};
}

Specs qk_norms(Size q, Size k, Split split) {
  return when(&Dims::qk_norm, {vector("self_attn.q_norm.weight", q, split),
                               vector("self_attn.k_norm.weight", k, split)});
}

Specs latent_attention() {
  const Size queries{&Dims::heads, &Dims::query_size};
  const Size q_rank{&Dims::q_rank};
  const Size kv_rank{&Dims::kv_rank};
  return norms() +
         when(&Dims::full_q, {linear("self_attn.q_proj", Split::rows, queries, kHidden)}) +
         when(&Dims::q_rank,
              {linear("self_attn.q_a_proj", Split::none, q_rank, kHidden, &Dims::qkv_bias),
               vector("self_attn.q_a_layernorm.weight", q_rank),
               linear("self_attn.q_b_proj", Split::rows, queries, q_rank)}) +
         Specs{linear("self_attn.kv_a_proj_with_mqa", Split::none, {&Dims::latent_size}, kHidden,
                      &Dims::qkv_bias),
               vector("self_attn.kv_a_layernorm.weight", kv_rank),
               linear("self_attn.kv_b_proj", Split::rows, {&Dims::heads, &Dims::expanded_size},
                      kv_rank),
               linear("self_attn.o_proj", Split::columns, kHidden,
                      {&Dims::heads, &Dims::value_size}, &Dims::output_bias)};
}

Specs indexer() {
  const Size key{&Dims::index_size};
  return {linear("self_attn.indexer.wq_b", Split::none, {&Dims::index_heads, &Dims::index_size},
                 {&Dims::q_rank}),
          linear("self_attn.indexer.wk", Split::none, key, kHidden),
          in_float32(vector("self_attn.indexer.k_norm.weight", key)),
          in_float32(vector("self_attn.indexer.k_norm.bias", key)),
          router("self_attn.indexer.weights_proj", {&Dims::index_heads})};
}

std::vector<Family> make_families() {
  const Keys common = {{&Dims::layers, "num_hidden_layers"},
                       {&Dims::hidden, "hidden_size"},
                       {&Dims::vocabulary, "vocab_size"},
                       {&Dims::heads, "num_attention_heads"},
                       flag(&Dims::tied, "tie_word_embeddings")};
  const Keys grouped =
      common + Keys{{&Dims::kv_heads, "num_key_value_heads", 0}, {&Dims::head_size, "head_dim", 0}};
  const Keys dense_keys = {{&Dims::mlp_width, "intermediate_size"}};
  const Keys biases = {flag(&Dims::qkv_bias, "attention_bias"),
                       flag(&Dims::output_bias, "attention_bias")};
  const Keys llama = grouped + dense_keys + biases + Keys{flag(&Dims::mlp_bias, "mlp_bias")};
  const Keys qwen2 = grouped + dense_keys + Keys{flag(&Dims::qkv_bias, "qkv_bias", true)};
  const Keys qwen3 =
      grouped + dense_keys + biases + Keys{flag(&Dims::qk_norm, "use_qk_norm", true)};
  const Keys qwen_experts = {{&Dims::experts, "num_local_experts", 0},
                             {&Dims::experts, "num_experts", 0},
                             {&Dims::expert_width, "moe_intermediate_size"},
                             {&Dims::sparse_step, "decoder_sparse_step", 1}};
  const Keys mixtral = grouped + Keys{{&Dims::experts, "num_local_experts"},
                                      {&Dims::expert_width, "intermediate_size"}};
  const Keys deepseek = common + dense_keys + biases +
                        Keys{{&Dims::kv_heads, "", 1},
                             {&Dims::router_bias, "", 1},
                             {&Dims::extra_layers, "num_nextn_predict_layers", 1},
                             {&Dims::q_rank, "q_lora_rank", 0},
                             {&Dims::kv_rank, "kv_lora_rank"},
                             {&Dims::nope_size, "qk_nope_head_dim"},
                             {&Dims::rope_size, "qk_rope_head_dim"},
                             {&Dims::value_size, "v_head_dim"},
                             {&Dims::experts, "n_routed_experts"},
                             {&Dims::expert_width, "moe_intermediate_size"},
                             {&Dims::shared_experts, "n_shared_experts", 0},
                             {&Dims::dense_layers, "first_k_dense_replace", 0},
                             {&Dims::sparse_period, "moe_layer_freq", 1}};

  const Specs attention =
      grouped_attention() + qk_norms({&Dims::head_size}, {&Dims::head_size}, Split::none);
  const Specs dense = mlp({"mlp.gate_up_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"},
                          {&Dims::mlp_width});
  const Specs routed =
      Specs{router("mlp.gate", {&Dims::experts})} +
      experts("mlp.experts.#.gate_proj", "mlp.experts.#.up_proj", "mlp.experts.#.down_proj");
  const ModuleSpec mixtral_router = router("block_sparse_moe.gate", {&Dims::experts});
  const Specs mixtral_experts =
      experts("block_sparse_moe.experts.#.w1", "block_sparse_moe.experts.#.w3",
              "block_sparse_moe.experts.#.w2");
  const Specs minimax_sparse = Specs{in_float32(mixtral_router)} + mixtral_experts +
                               router_bias("block_sparse_moe.e_score_correction_bias");
  const Specs qwen2_sparse =
      routed + when(&Dims::shared_width,
                    mlp({"mlp.shared_expert.gate_up_proj", "mlp.shared_expert.gate_proj",
                         "mlp.shared_expert.up_proj", "mlp.shared_expert.down_proj"},
                        {&Dims::shared_width}) +
                        Specs{router("mlp.shared_expert_gate", {})});
  const Specs deepseek_sparse =
      routed + router_bias("mlp.gate.e_score_correction_bias") +
      when(&Dims::shared_width,
           mlp({"mlp.shared_experts.gate_up_proj", "mlp.shared_experts.gate_proj",
                "mlp.shared_experts.up_proj", "mlp.shared_experts.down_proj"},
               {&Dims::shared_width}));

  return {
      {{"llama"}, "LlamaForCausalLM", llama, attention, dense},
      {{"mistral"}, "MistralForCausalLM", llama, attention, dense},
      {{"qwen2"}, "Qwen2ForCausalLM", qwen2, attention, dense},
      {{"qwen3"},
       "Qwen3ForCausalLM",
       qwen3 + Keys{{&Dims::head_size, "head_dim", 128}},
       attention,
       dense},
      {{"phi3"}, "Phi3ForCausalLM", grouped + dense_keys, attention, dense, {}, {}, true},
      {{"mixtral"},
       "MixtralForCausalLM",
       mixtral,
       attention,
       {},
       Specs{mixtral_router} + mixtral_experts},
      {{"qwen2_moe"},
       "Qwen2MoeForCausalLM",
       qwen2 + qwen_experts + Keys{{&Dims::shared_width, "shared_expert_intermediate_size"}},
       attention,
       dense,
       qwen2_sparse},
      {{"qwen3_moe"}, "Qwen3MoeForCausalLM", qwen3 + qwen_experts, attention, dense, routed},
      {{"deepseek_v3", "kimi_k2"},
       "DeepseekV3ForCausalLM",
       deepseek,
       latent_attention(),
       dense,
       deepseek_sparse},
      {{"deepseek_v32", "glm_moe_dsa"},
       "DeepseekV32ForCausalLM",
       deepseek +
           Keys{{&Dims::index_heads, "index_n_heads"}, {&Dims::index_size, "index_head_dim"}},
       latent_attention(),
       dense,
       deepseek_sparse,
       indexer()},
      {{"minimax_m2"},
       "MiniMaxM2ForCausalLM",
       mixtral + Keys{flag(&Dims::qk_norm, "use_qk_norm", true),
                      flag(&Dims::router_bias, "use_routing_bias", true)},
       grouped_attention() + qk_norms(kQueries, kKeys, Split::rows),
       {},
       minimax_sparse},
  };
}

}  // namespace

std::span<const Family> families() {
  static const std::vector<Family> all = make_families();
  return all;
}

const Specs& first_modules() {
  static const Specs specs = {matrix("model.embed_tokens", Role::embedding, Split::padded_rows,
                                     {&Dims::vocabulary}, kHidden)};
  return specs;
}

const Specs& last_modules() {
  static const Specs specs =
      Specs{vector("model.norm.weight", kHidden)} +
      when(&Dims::untied,
           {matrix("lm_head", Role::sensitive, Split::padded_rows, {&Dims::vocabulary}, kHidden)});
  return specs;
}

}  // namespace kvlane::weights
