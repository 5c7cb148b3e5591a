#include "weights/plan/layers.h"

namespace kvlane::weights::table {
namespace {

Size hidden() { return {&Dims::hidden}; }
Size keys() { return {&Dims::kv_heads, &Dims::head_size}; }
Size values() { return {&Dims::kv_heads, &Dims::value_size}; }
Size state_values() { return {&Dims::state_heads, &Dims::state_head_size}; }

// A head's gate follows its query.
Size queries() {
  return {&Dims::heads, [](const Dims& d) { return d.head_size * (1 + d.query_gate); }};
}

Count constant(std::int64_t value) {
  return [value](const Dims&) { return value; };
}

Specs linear(const Name& name, Split split, const Size& rows, const Size& columns,
             Dim bias = nullptr) {
  return matrix(name, Role::linear, split, rows, columns, bias);
}

// Its members all read the hidden state.
Specs fused(const Name& name, Role role, Split split, std::vector<MemberSpec> members,
            Dim bias = nullptr) {
  return {{name, role, split, std::move(members), hidden(), bias}};
}

// One tensor, each of whose parts the ranks divide by itself.
std::vector<MemberSpec> parts(const Name& name, const std::vector<Size>& sizes) {
  std::vector<MemberSpec> members;
  members.reserve(sizes.size());
  for (const Size& size : sizes) members.push_back({name, size});
  return members;
}

Specs convolution(const Name& in, const std::vector<Size>& channels) {
  const auto tensor = [&](const Name& name, std::vector<Count> tail) {
    return Specs{{name, Role::vector, Split::rows, parts(name, channels), {}, {}, std::move(tail)}};
  };
  return tensor(in + "conv1d.weight", {&Dims::one, &Dims::conv_width}) +
         when(&Dims::conv_bias, tensor(in + "conv1d.bias", {}));
}

Specs per_state_head(const Name& in) {
  return vector(in + "dt_bias", {&Dims::state_heads}, Split::rows) +
         in_dtype(DType::float32, vector(in + "A_log", {&Dims::state_heads}, Split::rows));
}

Specs qkv(const Name& in, const std::vector<MemberSpec>& after_k) {
  const std::vector<MemberSpec> first = {{in + "q_proj", queries()}, {in + "k_proj", keys()}};
  return fused(in + "qkv_proj", Role::linear, Split::rows, first + after_k, &Dims::qkv_bias);
}

Specs output(const Name& in) {
  return linear(in + "o_proj", Split::columns, hidden(), {&Dims::heads, &Dims::value_size},
                &Dims::output_bias);
}

// Where windows overlap, as in layers with an indexer, it keeps two halves.
Specs compressor(const Name& in, Dim size) {
  const Count width = [size](const Dims& d) { return d.*size * (1 + d.indexed); };
  const Size rows{&Dims::one, width};
  return in_dtype(DType::float32, vector(in + "ape", {&Dims::compression}, Split::none, {width})) +
         fused(in + "fused_wkv_wgate", Role::sensitive, Split::none,
               {{in + "wkv", rows}, {in + "wgate", rows}}) +
         vector(in + "norm.weight", {size});
}

Specs index_queries(const Name& in) {
  return linear(in + "wq_b", Split::none, {&Dims::index_heads, &Dims::index_size}, {&Dims::q_rank});
}

Specs index_weights(const Name& in) {
  return matrix(in + "weights_proj", Role::sensitive, Split::none, {&Dims::index_heads}, hidden());
}

}  // namespace

Specs when(const Count& condition, Specs specs) {
  for (ModuleSpec& spec : specs) spec.when.push_back(condition);
  return specs;
}

Specs unless(const Count& condition, Specs specs) {
  return when([condition](const Dims& d) { return condition(d) == 0; }, std::move(specs));
}

Specs in_dtype(DType dtype, Specs specs) {
  for (ModuleSpec& spec : specs) spec.dtype = dtype;
  return specs;
}

Specs fused_on_disk(Specs specs) {
  for (ModuleSpec& spec : specs) spec.fused_on_disk = true;
  return specs;
}

Specs matrix(const Name& name, Role role, Split split, const Size& rows, const Size& columns,
             Dim bias) {
  return {{name, role, split, {{name, rows}}, columns, bias}};
}

Specs vector(const Name& name, const Size& size, Split split, std::vector<Count> tail) {
  return {{name, Role::vector, split, {{name, size}}, {}, {}, std::move(tail)}};
}

Specs norms(std::initializer_list<Name> names) {
  Specs specs;
  for (const Name& name : names) specs = specs + vector(name + ".weight", hidden());
  return specs;
}

Specs grouped_attention(const Name& in) {
  return qkv(in, {{in + "v_proj", values()}}) + output(in);
}

Specs head_norms() {
  return vector("self_attn.q_norm.weight", {&Dims::head_size}) +
         vector("self_attn.k_norm.weight", {&Dims::head_size});
}

Specs full_qk_norms(Split split) {
  return vector("self_attn.q_norm.weight", queries(), split) +
         vector("self_attn.k_norm.weight", keys(), split);
}

Specs gemma4_attention() {
  const Name in = "self_attn.";
  const Specs own = when(&Dims::k_is_v, qkv(in, {{"self_attn.k_proj", keys(), true}})) +
                    unless(&Dims::k_is_v, qkv(in, {{"self_attn.v_proj", values()}})) + head_norms();
  const Specs borrowed =
      linear("self_attn.q_proj", Split::rows, queries(), hidden(), &Dims::qkv_bias) +
      vector("self_attn.q_norm.weight", {&Dims::head_size}) +
      Specs{{"self_attn.k_proj", Role::unused},
            {"self_attn.v_proj", Role::unused},
            {"self_attn.k_norm", Role::unused}};
  return unless(&Dims::shares_kv, own) + when(&Dims::shares_kv, borrowed) + output(in);
}

// The indexer has a query for each KV head, and one key.
Specs minimax_indexed_attention() {
  const Name in = "self_attn.";
  return qkv(in, {{"self_attn.v_proj", values()},
                  {"self_attn.index_q_proj", {&Dims::kv_heads, &Dims::index_size}},
                  {"self_attn.index_k_proj", {&Dims::one, &Dims::index_size}}}) +
         output(in) + vector("self_attn.index_q_norm.weight", {&Dims::index_size}) +
         vector("self_attn.index_k_norm.weight", {&Dims::index_size});
}

Specs latent_attention() {
  const Size query_rows{&Dims::heads, [](const Dims& d) { return d.nope_size + d.rope_size; }};
  const Size latent{&Dims::one, [](const Dims& d) { return d.kv_rank + d.rope_size; }};
  const Size expanded{&Dims::heads, [](const Dims& d) { return d.nope_size + d.value_size; }};
  const Size q_rank{&Dims::q_rank};
  const Size kv_rank{&Dims::kv_rank};
  return unless(&Dims::q_rank, linear("self_attn.q_proj", Split::rows, query_rows, hidden())) +
         when(&Dims::q_rank,
              linear("self_attn.q_a_proj", Split::none, q_rank, hidden(), &Dims::qkv_bias) +
                  vector("self_attn.q_a_layernorm.weight", q_rank) +
                  linear("self_attn.q_b_proj", Split::rows, query_rows, q_rank)) +
         linear("self_attn.kv_a_proj_with_mqa", Split::none, latent, hidden(), &Dims::qkv_bias) +
         vector("self_attn.kv_a_layernorm.weight", kv_rank) +
         linear("self_attn.kv_b_proj", Split::rows, expanded, kv_rank) + output("self_attn.");
}

Specs indexer() {
  const Size key{&Dims::index_size};
  return index_queries("self_attn.indexer.") +
         linear("self_attn.indexer.wk", Split::none, key, hidden()) +
         in_dtype(DType::float32, vector("self_attn.indexer.k_norm.weight", key) +
                                      vector("self_attn.indexer.k_norm.bias", key)) +
         index_weights("self_attn.indexer.");
}

// One latent is both key and value, and the output is projected in groups of heads.
Specs compressed_attention() {
  const Size q_rank{&Dims::q_rank};
  const Size latent{&Dims::kv_rank};
  const Size groups{&Dims::output_groups, &Dims::output_rank};
  const Size group{&Dims::one, [](const Dims& d) { return d.heads * d.kv_rank / d.output_groups; }};
  return fused("attn.fused_wqa_wkv", Role::linear, Split::none,
               {{"attn.wq_a", q_rank}, {"attn.wkv", latent}}) +
         vector("attn.q_norm.weight", q_rank) + vector("attn.kv_norm.weight", latent) +
         linear("attn.wq_b", Split::rows, {&Dims::heads, &Dims::kv_rank}, q_rank) +
         in_dtype(DType::float32, vector("attn.attn_sink", {&Dims::heads}, Split::rows)) +
         linear("attn.wo_a", Split::rows, groups, group) +
         linear("attn.wo_b", Split::columns, hidden(), groups) +
         when(&Dims::compression, compressor("attn.compressor.", &Dims::kv_rank)) +
         when(&Dims::indexed, index_queries("attn.indexer.") + index_weights("attn.indexer.") +
                                  compressor("attn.indexer.compressor.", &Dims::index_size));
}

// Interleaved, the projections hold all that belongs to one key head, and then the next head's.
Specs delta_net(bool interleaved) {
  const Name qkvz = "linear_attn.in_proj_qkvz";
  const Name ba = "linear_attn.in_proj_ba";
  const Size key_rows{&Dims::key_heads, &Dims::state_size};
  const std::vector<Size> channels = {key_rows, key_rows, state_values()};
  const auto gates = [](const Dims& d) { return 2 * d.state_heads / d.key_heads; };
  const auto all = [=](const Dims& d) { return 2 * d.state_size + gates(d) * d.state_head_size; };
  const Specs together =
      linear(qkvz, Split::rows, {&Dims::key_heads, all}, hidden()) +
      matrix(ba, Role::sensitive, Split::rows, {&Dims::key_heads, gates}, hidden());
  const Specs apart = fused(qkvz, Role::linear, Split::rows,
                            parts("linear_attn.in_proj_qkv", channels) +
                                parts("linear_attn.in_proj_z", {state_values()})) +
                      fused(ba, Role::sensitive, Split::rows,
                            {{"linear_attn.in_proj_b", {&Dims::state_heads}},
                             {"linear_attn.in_proj_a", {&Dims::state_heads}}});
  return (interleaved ? together : apart) + convolution("linear_attn.", channels) +
         per_state_head("linear_attn.") +
         vector("linear_attn.norm.weight", {&Dims::state_head_size}) +
         linear("linear_attn.out_proj", Split::columns, hidden(), state_values());
}

// The projection's parts are z, x, B, C and dt, and the convolution's are x, B and C.
Specs mamba2(const Name& in) {
  const Size groups{&Dims::state_groups, &Dims::state_size};
  const Size heads{&Dims::state_heads};
  const Name projection = in + "in_proj";
  return fused_on_disk(
             fused(projection, Role::linear, Split::rows,
                   parts(projection, {state_values(), state_values(), groups, groups, heads}),
                   &Dims::state_bias)) +
         convolution(in, {state_values(), groups, groups}) + per_state_head(in) +
         vector(in + "D", heads, Split::rows) +
         vector(in + "norm.weight", state_values(), Split::rows) +
         linear(in + "out_proj", Split::columns, hidden(), state_values(), &Dims::state_bias);
}

Specs gated_mlp(const Name& in, Dim width) {
  return fused(in + "gate_up_proj", Role::linear, Split::rows,
               {{in + "gate_proj", {width}}, {in + "up_proj", {width}}}, &Dims::mlp_bias) +
         linear(in + "down_proj", Split::columns, hidden(), {width}, &Dims::mlp_bias);
}

Specs plain_mlp(const Name& in, Dim width) {
  return linear(in + "up_proj", Split::rows, {width}, hidden(), &Dims::mlp_bias) +
         linear(in + "down_proj", Split::columns, hidden(), {width}, &Dims::mlp_bias);
}

Specs router(const Name& name) {
  return matrix(name, Role::sensitive, Split::none, {&Dims::experts}, hidden());
}

Specs router_bias(const Name& name) {
  return when(&Dims::router_bias, in_dtype(DType::float32, vector(name, {&Dims::experts})));
}

Specs experts(const ExpertNames& names) {
  const Size width{&Dims::expert_width};
  const Size outer{&Dims::one,
                   [](const Dims& d) { return d.expert_latent != 0 ? d.expert_latent : d.hidden; }};
  const auto member = [&](const Name& name, const Size& rows) {
    return std::vector<MemberSpec>{{names.stored + "#." + name, rows}};
  };
  const bool gated = !names.gate.empty();
  const auto up = member(names.up, width);
  return {{.name = names.in + "w13",
           .split = Split::rows,
           .members = gated ? member(names.gate, width) + up : up,
           .columns = outer,
           .stacked_name = names.in + (gated ? "gate_up_proj" : "up_proj")},
          {.name = names.in + "w2",
           .split = Split::columns,
           .members = member(names.down, outer),
           .columns = width,
           .stacked_name = names.in + "down_proj"}};
}

Specs stream_mixer(const Name& name, const Count& rows, std::int64_t scales) {
  const Count all_streams = [](const Dims& d) { return d.streams * d.hidden; };
  return in_dtype(DType::float32,
                  vector(name + "fn", {&Dims::one, rows}, Split::none, {all_streams}) +
                      vector(name + "base", {&Dims::one, rows}) +
                      vector(name + "scale", {&Dims::one, constant(scales)}));
}

}  // namespace kvlane::weights::table
