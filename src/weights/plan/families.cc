#include "weights/plan/families.h"

#include <array>

#include "weights/plan/layers.h"

namespace kvlane::weights {
namespace table {
namespace {

using Families = std::vector<Family>;

Key flag(Dim dim, std::string_view name, bool fallback = false) {
  return {dim, name, fallback, true};
}

Key always(Dim dim) { return {dim, "", 1}; }

// A layer of the other kind has `other` in place of `dim`, unless the config goes layer by layer.
Rule or_other(Dim dim, Dim other) {
  return {dim, [=](const Dims& d) {
            return d.other != 0 && d.*other != 0 && d.per_layer_config == 0 ? d.*other : d.*dim;
          }};
}

Rule kind_is(Dim dim, std::int64_t kind) {
  return {dim, [=](const Dims& d) { return d.kind == kind; }};
}

Rule by_window(Dim dim, std::int64_t full, std::int64_t sliding) {
  return {dim, {}, "layer_types", {{"full_attention", full}, {"sliding_attention", sliding}}};
}

Rule by_number(Dim dim, std::string_view key) { return {dim, {}, key, {{"0", 0}, {"1", 1}}}; }

// What many families have in common.
struct Usual {
  Keys common = {{&Dims::layers, "num_hidden_layers"},
                 {&Dims::hidden, "hidden_size"},
                 {&Dims::vocabulary, "vocab_size"},
                 {&Dims::heads, "num_attention_heads"},
                 flag(&Dims::tied, "tie_word_embeddings")};
  Keys grouped =
      common + Keys{{&Dims::kv_heads, "num_key_value_heads", 0}, {&Dims::head_size, "head_dim", 0}};
  Keys width = {{&Dims::mlp_width, "intermediate_size"}};
  Keys biases = {flag(&Dims::qkv_bias, "attention_bias"),
                 flag(&Dims::output_bias, "attention_bias")};
  Keys mlp_bias = {flag(&Dims::mlp_bias, "mlp_bias")};
  Keys dense = grouped + width + biases;
  Keys routed = {{&Dims::experts, "n_routed_experts"},
                 {&Dims::expert_width, "moe_intermediate_size"},
                 always(&Dims::router_bias)};
  Keys local_experts = {{&Dims::experts, "num_local_experts"},
                        {&Dims::expert_width, "intermediate_size"}};

  Rule mlp_types = {&Dims::sparse, {}, "mlp_layer_types", {{"dense", 0}, {"sparse", 1}}};
  Rule after_dense = {&Dims::sparse, [](const Dims& d) { return d.layer >= d.dense_layers; }};
  Rules some_sparse = {{&Dims::kind, {}, "mlp_only_layers"},
                       {&Dims::sparse,
                        [](const Dims& d) {
                          return d.layer >= d.dense_layers && d.layer % d.sparse_period == 0 &&
                                 (d.layer + 1) % d.sparse_step == 0 && d.kind == 0;
                        }},
                       mlp_types};

  Specs two_norms = norms({"input_layernorm", "post_attention_layernorm"});
  Specs attention = two_norms + grouped_attention() + when(&Dims::qk_norm, head_norms());
  Specs mlp = gated_mlp("mlp.", &Dims::mlp_width);
  Specs moe = router("mlp.gate") + experts();
  Specs mixtral_experts = experts({"mlp.experts.", "block_sparse_moe.experts.", "w1", "w3", "w2"});

  [[nodiscard]] Specs mlp_or(const Specs& sparse) const {
    return unless(&Dims::sparse, mlp) + when(&Dims::sparse, sparse);
  }
};

Specs shared_mlp(const Name& in) {
  return when(&Dims::shared_width, gated_mlp(in, &Dims::shared_width));
}

Families llama_families(const Usual& usual) {
  const Keys llama = usual.dense + usual.mlp_bias;
  const Specs layer = usual.attention + usual.mlp;
  const Specs olmo2 = norms({"post_attention_layernorm", "post_feedforward_layernorm"}) +
                      grouped_attention() + full_qk_norms(Split::none) + usual.mlp;
  const Specs llama4 =
      usual.attention + unless(&Dims::sparse, gated_mlp("feed_forward.", &Dims::mlp_width)) +
      when(&Dims::sparse, router("feed_forward.router") + experts({"feed_forward.experts."}) +
                              gated_mlp("feed_forward.shared_expert.", &Dims::expert_width));
  return {
      {{"llama"}, "LlamaForCausalLM", llama, layer},
      {{"mistral"}, "MistralForCausalLM", llama, layer},
      {{"ministral", "ministral3"}, "MinistralForCausalLM", usual.grouped + usual.width, layer},
      {{"smollm3"}, "SmolLM3ForCausalLM", llama, layer},
      {{"granite"}, "GraniteForCausalLM", llama, layer},
      {{"phi3"}, "Phi3ForCausalLM", usual.grouped + usual.width, fused_on_disk(layer)},
      {{"mixtral"},
       "MixtralForCausalLM",
       usual.grouped + usual.local_experts,
       usual.attention + router("block_sparse_moe.gate") + usual.mixtral_experts},
      {{"olmo"}, "OlmoForCausalLM", usual.dense, grouped_attention() + usual.mlp, {}, Specs()},
      {{"olmo2", "olmo3"}, "Olmo2ForCausalLM", usual.dense, olmo2},
      {{"olmoe"},
       "OlmoeForCausalLM",
       usual.grouped + usual.biases + usual.local_experts,
       usual.attention + full_qk_norms(Split::none) + usual.moe},
      {{"llama4_text"},
       "Llama4ForCausalLM",
       usual.grouped + usual.biases + usual.local_experts +
           Keys{{&Dims::mlp_width, "intermediate_size_mlp"},
                {&Dims::sparse_step, "interleave_moe_layer_step", 1},
                always(&Dims::transposed)},
       llama4,
       {{&Dims::sparse, [](const Dims& d) { return (d.layer + 1) % d.sparse_step == 0; }},
        {&Dims::sparse, {}, "moe_layers"}}},
  };
}

Families qwen_families(const Usual& usual) {
  const Keys qwen2 = usual.grouped + usual.width + Keys{flag(&Dims::qkv_bias, "qkv_bias", true)};
  const Keys qwen3 = usual.dense + Keys{flag(&Dims::qk_norm, "use_qk_norm", true)};
  const Keys sparse = {{&Dims::experts, "num_local_experts", 0},
                       {&Dims::experts, "num_experts", 0},
                       {&Dims::expert_width, "moe_intermediate_size"},
                       {&Dims::sparse_step, "decoder_sparse_step", 1}};
  const Keys shared = {{&Dims::shared_width, "shared_expert_intermediate_size"}};
  const Keys hybrid = usual.grouped + usual.biases +
                      Keys{flag(&Dims::query_gate, "attn_output_gate", true),
                           {&Dims::attention_step, "full_attention_interval", 4},
                           {&Dims::key_heads, "linear_num_key_heads"},
                           {&Dims::state_size, "linear_key_head_dim"},
                           {&Dims::state_heads, "linear_num_value_heads"},
                           {&Dims::state_head_size, "linear_value_head_dim"},
                           {&Dims::conv_width, "linear_conv_kernel_dim"}};
  const Rules some_attend = {
      {&Dims::attends, [](const Dims& d) { return (d.layer + 1) % d.attention_step == 0; }},
      {&Dims::attends, {}, "layer_types", {{"full_attention", 1}, {"linear_attention", 0}}}};

  const Specs with_shared =
      usual.moe + shared_mlp("mlp.shared_expert.") +
      when(&Dims::shared_width,
           matrix("mlp.shared_expert_gate", Role::sensitive, Split::none, {}, {&Dims::hidden}));
  const auto mixer = [&](bool interleaved) {
    return usual.two_norms + when(&Dims::attends, grouped_attention() + head_norms()) +
           unless(&Dims::attends, delta_net(interleaved));
  };
  return {
      {{"qwen2"}, "Qwen2ForCausalLM", qwen2, usual.attention + usual.mlp},
      {{"qwen3", "qwen3_vl_text"},
       "Qwen3ForCausalLM",
       qwen3 + Keys{{&Dims::head_size, "head_dim", 128}},
       usual.attention + usual.mlp},
      {{"qwen2_moe"},
       "Qwen2MoeForCausalLM",
       qwen2 + sparse + shared,
       usual.attention + usual.mlp_or(with_shared),
       usual.some_sparse},
      {{"qwen3_moe"},
       "Qwen3MoeForCausalLM",
       qwen3 + sparse,
       usual.attention + usual.mlp_or(usual.moe),
       usual.some_sparse},
      {{"qwen3_vl_moe_text"},
       "",
       qwen3 + sparse +
           Keys{flag(&Dims::transposed, kTransposedKey, true), always(&Dims::either_way)},
       usual.attention + usual.mlp_or(usual.moe),
       usual.some_sparse},
      {{"qwen3_next"},
       "Qwen3NextForCausalLM",
       hybrid + usual.width + sparse + shared,
       mixer(true) + usual.mlp_or(with_shared),
       some_attend + usual.some_sparse},
      {{"qwen3_5_text"},
       "Qwen3_5ForCausalLM",
       hybrid + usual.width,
       mixer(false) + usual.mlp,
       some_attend},
      {{"qwen3_5_moe_text"},
       "Qwen3_5MoeForCausalLM",
       hybrid + sparse + shared,
       mixer(false) + with_shared,
       some_attend},
  };
}

Families deepseek_and_glm_families(const Usual& usual) {
  const Keys sparse = usual.width + usual.routed +
                      Keys{{&Dims::extra_layers, "num_nextn_predict_layers", 1},
                           {&Dims::shared_experts, "n_shared_experts", 0},
                           {&Dims::dense_layers, "first_k_dense_replace", 0},
                           {&Dims::sparse_period, "moe_layer_freq", 1}};
  const Keys latent = usual.common + usual.biases + sparse +
                      Keys{always(&Dims::kv_heads),
                           {&Dims::q_rank, "q_lora_rank", 0},
                           {&Dims::kv_rank, "kv_lora_rank"},
                           {&Dims::nope_size, "qk_nope_head_dim"},
                           {&Dims::rope_size, "qk_rope_head_dim"},
                           {&Dims::value_size, "v_head_dim"}};
  const Keys glm = usual.grouped + usual.width +
                   Keys{flag(&Dims::qkv_bias, "attention_bias"),
                        {&Dims::extra_layers, "num_nextn_predict_layers", 0}};
  const Specs feed_forward =
      usual.mlp_or(usual.moe + router_bias("mlp.gate.e_score_correction_bias") +
                   shared_mlp("mlp.shared_experts."));
  const Specs layer =
      usual.two_norms + latent_attention() + when(&Dims::indexed, indexer()) + feed_forward;
  const Specs glm_layer = usual.attention + fused_on_disk(usual.mlp);
  return {
      {{"deepseek_v2"},
       "DeepseekV2ForCausalLM",
       latent + usual.mlp_bias + Keys{{&Dims::router_bias, "", 0}},
       layer,
       usual.some_sparse},
      {{"deepseek_v3", "kimi_k2", "glm4_moe_lite"},
       "DeepseekV3ForCausalLM",
       latent,
       layer,
       usual.some_sparse},
      {{"deepseek_v32", "glm_moe_dsa"},
       "DeepseekV32ForCausalLM",
       latent + Keys{{&Dims::index_heads, "index_n_heads"},
                     {&Dims::index_size, "index_head_dim"},
                     always(&Dims::indexed)},
       layer,
       usual.some_sparse +
           Rules{{&Dims::indexed, {}, "indexer_types", {{"full", 1}, {"shared", 0}}}}},
      {{"glm"}, "GlmForCausalLM", glm, glm_layer},
      {{"glm4"},
       "Glm4ForCausalLM",
       glm,
       glm_layer + norms({"post_self_attn_layernorm", "post_mlp_layernorm"})},
      {{"glm4_moe"},
       "Glm4MoeForCausalLM",
       glm + sparse + Keys{flag(&Dims::qk_norm, "use_qk_norm")},
       usual.attention + feed_forward,
       usual.some_sparse},
  };
}

// Its tensors have DeepSeek's own names, from which transformers departs.
Family deepseek_v4(const Usual& usual) {
  const Count mixes = [](const Dims& d) { return (2 + d.streams) * d.streams; };
  const Specs hash_table =
      vector("ffn.gate.tid2eid", {&Dims::vocabulary}, Split::none, {&Dims::experts_per_token});
  return {
      .model_types = {"deepseek_v4", "deepseek_ref"},
      .architecture = "DeepseekV4ForCausalLM",
      .keys = usual.common + usual.routed +
              Keys{always(&Dims::kv_heads),
                   {&Dims::kv_rank, "head_dim"},
                   {&Dims::q_rank, "q_lora_rank"},
                   {&Dims::output_groups, "o_groups"},
                   {&Dims::output_rank, "o_lora_rank"},
                   {&Dims::streams, "hc_mult"},
                   {&Dims::index_heads, "index_n_heads"},
                   {&Dims::index_size, "index_head_dim"},
                   {&Dims::light_compression, "compress_rates.compressed_sparse_attention", 4},
                   {&Dims::heavy_compression, "compress_rates.heavily_compressed_attention", 128},
                   {&Dims::experts_per_token, "num_experts_per_tok"},
                   {&Dims::shared_experts, "n_shared_experts", 1},
                   {&Dims::hash_layers, "num_hash_layers", 3}},
      .layer = norms({"attn_norm", "ffn_norm"}) + stream_mixer("hc_attn_", mixes, 3) +
               stream_mixer("hc_ffn_", mixes, 3) + compressed_attention() + router("ffn.gate") +
               when(&Dims::hashed, in_dtype(DType::int32, hash_table)) +
               unless(&Dims::hashed, router_bias("ffn.gate.e_score_correction_bias")) +
               experts({"ffn.experts.", "ffn.experts.", "w1", "w3", "w2"}) +
               shared_mlp("ffn.shared_experts."),
      .rules = {{&Dims::hashed, [](const Dims& d) { return d.layer < d.hash_layers; }},
                {&Dims::hashed, {}, "mlp_layer_types", {{"hash_moe", 1}, {"moe", 0}}},
                {&Dims::kind,
                 [](const Dims& d) { return d.layer > 1 && d.layer % 2 == 1 ? 1 : 2; }},
                {&Dims::kind, {}, "compress_ratios", {{"0", 0}, {"4", 1}, {"128", 2}}},
                {&Dims::kind,
                 {},
                 "layer_types",
                 {{"sliding_attention", 0},
                  {"compressed_sparse_attention", 1},
                  {"heavily_compressed_attention", 2}}},
                kind_is(&Dims::indexed, 1),
                {&Dims::compression,
                 [](const Dims& d) {
                   return std::array<std::int64_t, 3>{0, d.light_compression,
                                                      d.heavy_compression}[d.kind];
                 }}},
      .last = final_norm() + stream_mixer("model.hc_head_", &Dims::streams, 1),
      .renames = {{".self_attn.", ".attn."},
                  {".mlp.", ".ffn."},
                  {".input_layernorm.", ".attn_norm."},
                  {".post_attention_layernorm.", ".ffn_norm."},
                  {".attn_hc.", ".hc_attn_"},
                  {".ffn_hc.", ".hc_ffn_"},
                  {".hc_head.hc_", ".hc_head_"},
                  {".q_a_proj.", ".wq_a."},
                  {".q_b_proj.", ".wq_b."},
                  {".kv_proj.", ".wkv."},
                  {".o_a_proj.", ".wo_a."},
                  {".o_b_proj.", ".wo_b."},
                  {".q_a_norm.", ".q_norm."},
                  {".kv_norm.", ".norm."},
                  {".sinks.", ".attn_sink."},
                  {".position_bias.", ".ape."},
                  {".compressor.indexer.scorer.", ".indexer."},
                  {".compressor.indexer.wq_b.", ".indexer.wq_b."},
                  {".compressor.indexer.", ".indexer.compressor."},
                  {".compressor.gate_proj.", ".compressor.wgate."},
                  {".gate.bias.", ".gate.e_score_correction_bias."},
                  {".w1.", ".gate_proj."},
                  {".w3.", ".up_proj."},
                  {".shared_experts.w2.", ".shared_experts.down_proj."},
                  {".scale.", ".weight_scale."}},
      .prefixes = {{"embed.", "model.embed_tokens."},
                   {"head.", "lm_head."},
                   {"hc_head", "model.hc_head"}},
      .attention = "attn.",
      .always_wide = "compressor.*(kv|gate|weights)_proj"};
}

Families gemma_families(const Usual& usual) {
  const Size hidden{&Dims::hidden};
  const Size input{&Dims::layer_input};
  const Size all_inputs{&Dims::layer_inputs};
  const Specs around =
      usual.two_norms + norms({"pre_feedforward_layernorm", "post_feedforward_layernorm"});
  const Specs moe = router("router.proj") + vector("router.scale", hidden) +
                    vector("router.per_expert_scale", {&Dims::experts}) + experts({"experts."}) +
                    norms({"pre_feedforward_layernorm_2", "post_feedforward_layernorm_1",
                           "post_feedforward_layernorm_2"});
  const Specs layer_input =
      matrix("per_layer_input_gate", Role::linear, Split::none, input, hidden) +
      matrix("per_layer_projection", Role::linear, Split::none, hidden, input) +
      norms({"post_per_layer_input_norm"});
  const Specs layer_inputs =
      matrix("model.embed_tokens_per_layer", Role::sensitive, Split::padded_rows,
             {&Dims::layer_vocabulary}, all_inputs) +
      matrix("model.per_layer_model_projection", Role::linear, Split::rows, all_inputs, hidden) +
      vector("model.per_layer_projection_norm.weight", input);
  return {
      {{"gemma3_text"},
       "Gemma3ForCausalLM",
       usual.dense,
       around + grouped_attention() + head_norms() + usual.mlp},
      {.model_types = {"gemma4_text"},
       .architecture = "Gemma4ForCausalLM",
       .keys = usual.dense + Keys{{&Dims::other_head_size, "global_head_dim", 512},
                                  {&Dims::other_kv_heads, "num_global_key_value_heads", 0},
                                  flag(&Dims::k_is_v, "attention_k_eq_v"),
                                  {&Dims::kv_shared_layers, "num_kv_shared_layers", 0},
                                  flag(&Dims::double_mlp, "use_double_wide_mlp"),
                                  {&Dims::layer_input, "hidden_size_per_layer_input", 0},
                                  {&Dims::layer_vocabulary, "vocab_size_per_layer_input", 262144},
                                  flag(&Dims::sparse, "enable_moe_block"),
                                  {&Dims::experts, "num_experts", 0},
                                  {&Dims::expert_width, "expert_intermediate_size", 0},
                                  {&Dims::expert_width, "moe_intermediate_size", 0}},
       .layer = around + gemma4_attention() + usual.mlp + when(&Dims::sparse, moe) +
                when(&Dims::layer_input, layer_input) + vector("layer_scalar", {}),
       .rules = {{&Dims::other, [](const Dims& d) { return (d.layer + 1) % 6 == 0; }},
                 by_window(&Dims::other, 1, 0),
                 {&Dims::other,
                  [](const Dims& d) { return d.other != 0 || d.layer + 1 == d.layers; }},
                 {&Dims::k_is_v, [](const Dims& d) { return d.k_is_v * d.other; }},
                 {&Dims::other_kv_heads, [](const Dims& d) { return d.other_kv_heads * d.k_is_v; }},
                 or_other(&Dims::head_size, &Dims::other_head_size),
                 or_other(&Dims::kv_heads, &Dims::other_kv_heads),
                 {&Dims::shares_kv,
                  [](const Dims& d) { return d.layer >= d.layers - d.kv_shared_layers; }},
                 {&Dims::mlp_width,
                  [](const Dims& d) { return d.mlp_width * (1 + d.double_mlp * d.shares_kv); }}},
       .last = final_norm() + when(&Dims::layer_input, layer_inputs),
       .takes_per_layer_config = true},
  };
}

Families mamba_families(const Usual& usual) {
  const Size hidden{&Dims::hidden};
  const Size latent{&Dims::expert_latent};
  const auto project = [](const Name& name, const Size& rows, const Size& columns) {
    return matrix(name, Role::linear, Split::none, rows, columns, &Dims::mlp_bias);
  };
  const Specs nemotron_moe =
      router("mixer.gate") + router_bias("mixer.gate.e_score_correction_bias") +
      experts({.in = "mixer.experts.", .gate = ""}) +
      when(&Dims::shared_width, plain_mlp("mixer.shared_experts.", &Dims::shared_width)) +
      when(&Dims::expert_latent, project("mixer.fc1_latent_proj", latent, hidden) +
                                     project("mixer.fc2_latent_proj", hidden, latent));
  const decltype(Rule::words) kinds = {
      {"*", 0},     {"attention", 0}, {"full_attention", 0},   {"M", 1},
      {"mamba", 1}, {"E", 2},         {"linear_attention", 1}, {"moe", 2},
      {"mlp", 3},   {"-", 3}};

  const Keys granite = usual.grouped + usual.biases +
                       Keys{{&Dims::experts, "num_local_experts", 8},
                            {&Dims::expert_width, "intermediate_size"},
                            {&Dims::shared_width, "shared_intermediate_size", 0}};
  Specs shared = fused_on_disk(shared_mlp("shared_mlp."));
  shared[0].name = "shared_mlp.input_linear";
  shared[1].name = shared[1].members[0].name = "shared_mlp.output_linear";
  const Specs granite_layer =
      usual.two_norms + when(&Dims::attends, grouped_attention()) +
      when(&Dims::recurrent, mamba2("mamba.")) +
      when(&Dims::experts, router("block_sparse_moe.gate") +
                               experts({"mlp.experts.", "block_sparse_moe.experts."})) +
      shared;
  const Renames granite_names = {{".router.layer.", ".gate."},
                                 {".router.", ".gate."},
                                 {".mlp.input_linear.", ".mlp.experts.gate_up_proj."},
                                 {".mlp.output_linear.", ".mlp.experts.down_proj."}};
  return {
      {.model_types = {"nemotron_h"},
       .architecture = "NemotronHForCausalLM",
       .keys = usual.grouped + usual.width + usual.mlp_bias +
               Keys{{&Dims::state_heads, "mamba_num_heads"},
                    {&Dims::state_head_size, "mamba_head_dim"},
                    {&Dims::state_groups, "n_groups"},
                    {&Dims::state_size, "ssm_state_size"},
                    {&Dims::conv_width, "conv_kernel"},
                    flag(&Dims::conv_bias, "use_conv_bias", true),
                    flag(&Dims::state_bias, "use_bias"),
                    always(&Dims::router_bias),
                    {&Dims::experts, "n_routed_experts", 0},
                    {&Dims::expert_width, "moe_intermediate_size", 0},
                    {&Dims::expert_latent, "moe_latent_size", 0},
                    {&Dims::shared_width, "moe_shared_expert_intermediate_size", 0}},
       .layer =
           norms({"norm"}) + when(&Dims::attends, grouped_attention("mixer.")) +
           when(&Dims::recurrent, mamba2("mixer.")) +
           when([](const Dims& d) { return d.kind == 2; }, nemotron_moe) +
           when([](const Dims& d) { return d.kind == 3; }, plain_mlp("mixer.", &Dims::mlp_width)),
       .rules = {{&Dims::kind, {}, "hybrid_override_pattern", kinds},
                 {&Dims::kind, {}, "layers_block_type", kinds},
                 kind_is(&Dims::attends, 0),
                 kind_is(&Dims::recurrent, 1)},
       .last = norms({"model.norm_f"}),
       .prefixes = {{"backbone.", "model."}, {"model.embeddings.", "model.embed_tokens."}},
       .attention = "mixer."},
      {.model_types = {"granitemoe", "granitemoeshared"},
       .architecture = "GraniteMoeForCausalLM",
       .keys = granite,
       .layer = granite_layer,
       .renames = granite_names},
      {.model_types = {"granitemoehybrid"},
       .architecture = "GraniteMoeHybridForCausalLM",
       .keys = granite + Keys{{&Dims::state_heads, "mamba_n_heads"},
                              {&Dims::state_head_size, "mamba_d_head"},
                              {&Dims::state_groups, "mamba_n_groups"},
                              {&Dims::state_size, "mamba_d_state"},
                              {&Dims::conv_width, "mamba_d_conv"},
                              flag(&Dims::conv_bias, "mamba_conv_bias", true),
                              flag(&Dims::state_bias, "mamba_proj_bias"),
                              always(&Dims::kind)},
       .layer = granite_layer,
       .rules = {{&Dims::kind, {}, "layer_types", kinds},
                 kind_is(&Dims::attends, 0),
                 kind_is(&Dims::recurrent, 1)},
       .renames = granite_names},
  };
}

Families minimax_families(const Usual& usual) {
  const Keys m2 = usual.grouped + usual.local_experts +
                  Keys{flag(&Dims::qk_norm, "use_qk_norm", true),
                       flag(&Dims::router_bias, "use_routing_bias", true)};
  const Specs moe = in_dtype(DType::float32, router("block_sparse_moe.gate")) +
                    usual.mixtral_experts + router_bias("block_sparse_moe.e_score_correction_bias");
  return {
      {{"minimax_m2"},
       "MiniMaxM2ForCausalLM",
       m2,
       usual.two_norms + grouped_attention() + when(&Dims::qk_norm, full_qk_norms(Split::rows)) +
           moe},
      {.model_types = {"minimax_m3_vl_text"},
       .architecture = "MiniMaxM3SparseForCausalLM",
       .keys = m2 + Keys{{&Dims::mlp_width, "dense_intermediate_size"},
                         {&Dims::shared_width, "shared_intermediate_size"},
                         {&Dims::index_size, "index_head_dim", 128},
                         {&Dims::index_size, "sparse_attention_config.sparse_index_dim", 128},
                         always(&Dims::sparse)},
       .layer = usual.two_norms + unless(&Dims::indexed, grouped_attention()) +
                when(&Dims::indexed, minimax_indexed_attention()) + head_norms() +
                usual.mlp_or(moe + shared_mlp("block_sparse_moe.shared_experts.")),
       .rules = {by_number(&Dims::sparse, "moe_layer_freq"),
                 usual.mlp_types,
                 by_number(&Dims::indexed, "sparse_attention_config.sparse_attention_freq"),
                 {&Dims::indexed,
                  {},
                  "layer_types",
                  {{"full_attention", 0}, {"minimax_m3_sparse", 1}, {"indexed_attention", 1}}}},
       .renames = {{".indexer.", ".index_"}, {".gate.e_score", ".e_score"}}},
  };
}

Family mimo_v2(const Usual& usual) {
  return {.model_types = {"mimo_v2_flash"},
          .architecture = "MiMoV2FlashForCausalLM",
          .keys = usual.grouped + usual.width + usual.routed +
                  Keys{flag(&Dims::qkv_bias, "attention_bias"),
                       {&Dims::value_size, "v_head_dim", 0},
                       {&Dims::other_heads, "swa_num_attention_heads", 0},
                       {&Dims::other_kv_heads, "swa_num_key_value_heads", 0},
                       {&Dims::other_head_size, "swa_head_dim", 0},
                       {&Dims::other_value_size, "swa_v_head_dim", 0},
                       flag(&Dims::sinks, "add_full_attention_sink_bias"),
                       flag(&Dims::other_sinks, "add_swa_attention_sink_bias", true),
                       always(&Dims::dense_layers)},
          .layer = usual.attention +
                   when([](const Dims& d) { return d.other != 0 ? d.other_sinks : d.sinks; },
                        vector("self_attn.attention_sink_bias", {&Dims::heads}, Split::rows)) +
                   usual.mlp_or(in_dtype(DType::float32, router("mlp.gate")) + experts() +
                                router_bias("mlp.gate.e_score_correction_bias")),
          .rules = {usual.after_dense,
                    by_number(&Dims::sparse, "moe_layer_freq"),
                    usual.mlp_types,
                    {&Dims::other,
                     [](const Dims& d) { return d.layer != 0 && (d.layer + 1) % 6 != 0; }},
                    by_number(&Dims::other, "hybrid_layer_pattern"),
                    by_window(&Dims::other, 0, 1),
                    {&Dims::kv_heads, [](const Dims& d) { return d.kv_heads * (1 + d.other); }},
                    or_other(&Dims::heads, &Dims::other_heads),
                    or_other(&Dims::kv_heads, &Dims::other_kv_heads),
                    or_other(&Dims::head_size, &Dims::other_head_size),
                    or_other(&Dims::value_size, &Dims::other_value_size)},
          .renames = {{".sinks.", ".attention_sink_bias."}}};
}

Family step3p5(const Usual& usual) {
  Specs stacks = experts({"moe.experts."});
  stacks[0].members[0].stacked_name = "moe.gate_proj";
  stacks[0].members[1].stacked_name = "moe.up_proj";
  stacks[1].members[0].stacked_name = "moe.down_proj";
  return {.model_types = {"step3p5"},
          .architecture = "Step3p5ForCausalLM",
          .keys = usual.grouped + usual.width + usual.routed +
                  Keys{flag(&Dims::qkv_bias, "attention_bias"),
                       always(&Dims::qk_norm),
                       flag(&Dims::head_gate, "use_head_wise_attn_gate", true),
                       {&Dims::other_heads, "attention_other_setting.num_attention_heads", 0},
                       {&Dims::other_heads, "num_sliding_attention_heads", 0},
                       {&Dims::shared_width, "share_expert_dim"},
                       {&Dims::dense_layers, "first_k_dense_replace", 3},
                       {&Dims::extra_layers, "num_nextn_predict_layers", 0}},
          .layer = usual.attention +
                   when(&Dims::head_gate, matrix("self_attn.g_proj", Role::sensitive, Split::rows,
                                                 {&Dims::heads}, {&Dims::hidden})) +
                   usual.mlp_or(in_dtype(DType::float32, router("moe.gate")) + stacks +
                                router_bias("moe.router_bias") + shared_mlp("share_expert.")),
          .rules = {usual.after_dense,
                    {&Dims::sparse, {}, "moe_layers_enum"},
                    usual.mlp_types,
                    by_window(&Dims::other, 0, 1),
                    or_other(&Dims::heads, &Dims::other_heads)},
          .renames = {{".moe.", ".mlp."},
                      {".gate.e_score_correction_bias.", ".router_bias."},
                      {".mlp.shared_experts.", ".share_expert."}},
          .takes_per_layer_config = true};
}

Families make_families() {
  const Usual usual;
  return llama_families(usual) + qwen_families(usual) + deepseek_and_glm_families(usual) +
         gemma_families(usual) + mamba_families(usual) + minimax_families(usual) +
         Families{deepseek_v4(usual), mimo_v2(usual), step3p5(usual)};
}

}  // namespace
}  // namespace table

std::span<const Family> families() {
  static const std::vector<Family> all = table::make_families();
  return all;
}

std::span<const Wrapper> wrappers() {
  static constexpr auto kAll = std::to_array<Wrapper>({
      {"gemma3", "gemma3_text"},
      {"gemma4", "gemma4_text"},
      {.model_type = "llama4", .text_type = "llama4_text", .text_ties = true},
      {"minimax_m3", "minimax_m3_vl_text"},
      {"minimax_m3_vl", "minimax_m3_vl_text"},
      {.model_type = "mistral3", .text_type = "mistral", .any_text = true},
      {"qwen3_5", "qwen3_5_text"},
      {"qwen3_5_moe", "qwen3_5_moe_text"},
      {"qwen3_vl", "qwen3_vl_text"},
      {"qwen3_vl_moe", "qwen3_vl_moe_text"},
      {"step3p7", "step3p5"},
  });
  return kAll;
}

const Renames& wrapper_prefixes() {
  static const Renames all = {{"model.language_model.", "model."}, {"language_model.", ""}};
  return all;
}

std::span<const std::string_view> towers() {
  static constexpr auto kAll = std::to_array<std::string_view>(
      {"visual", "vision_tower", "vision_model", "audio_tower", "embed_vision", "embed_audio",
       "multi_modal_projector", "mm_projector", "patch_merge_mlp", "vit_large_projector"});
  return kAll;
}

Specs final_norm() { return table::norms({"model.norm"}); }

const ModuleSpec& embedding_spec() {
  static const Specs specs =
      table::matrix("model.embed_tokens", Role::embedding, Split::padded_rows, {&Dims::vocabulary},
                    {&Dims::hidden});
  return specs[0];
}

const ModuleSpec& head_spec() {
  static const Specs specs =
      table::unless(&Dims::tied, table::matrix("lm_head", Role::sensitive, Split::padded_rows,
                                               {&Dims::vocabulary}, {&Dims::hidden}));
  return specs[0];
}

}  // namespace kvlane::weights
