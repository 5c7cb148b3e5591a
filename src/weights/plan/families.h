// The model families, as tables: which config keys give their sizes, what kind each layer is of,
// and which modules a layer of that kind has.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kvlane/tensor.h"

namespace kvlane::weights {

// The sizes and switches of a model, or of one of its layers. One that a family doesn't have is 0.
struct Dims {
  std::int64_t one = 1;
  std::int64_t layers = 0, extra_layers = 0;
  std::int64_t hidden = 0, vocabulary = 0, tied = 0;
  std::int64_t heads = 0, kv_heads = 0, head_size = 0, value_size = 0;
  std::int64_t qkv_bias = 0, output_bias = 0, mlp_bias = 0, qk_norm = 0;
  std::int64_t query_gate = 0, head_gate = 0, sinks = 0, k_is_v = 0, kv_shared_layers = 0;
  // Of the second kind of attention layer, where a model has two.
  std::int64_t other_heads = 0, other_kv_heads = 0, other_head_size = 0, other_value_size = 0;
  std::int64_t other_sinks = 0, per_layer_config = 0;
  std::int64_t mlp_width = 0, double_mlp = 0, layer_input = 0, layer_inputs = 0;
  std::int64_t layer_vocabulary = 0;
  std::int64_t experts = 0, expert_width = 0, expert_latent = 0, experts_per_token = 0;
  std::int64_t shared_experts = 0, shared_width = 0, router_bias = 0;
  // Whether stacked experts are [experts, in, out], and whether some checkpoints differ in that.
  std::int64_t transposed = 0, either_way = 0;
  std::int64_t dense_layers = 0, sparse_period = 1, sparse_step = 1, hash_layers = 0;
  std::int64_t q_rank = 0, kv_rank = 0, nope_size = 0, rope_size = 0;
  std::int64_t output_groups = 0, output_rank = 0, streams = 0;
  std::int64_t index_heads = 0, index_size = 0, light_compression = 0, heavy_compression = 0;
  // Of recurrent layers: Mamba2 has groups, and linear attention has key heads.
  std::int64_t state_heads = 0, state_head_size = 0, state_groups = 0, key_heads = 0;
  std::int64_t state_size = 0, state_bias = 0, conv_width = 0, conv_bias = 0, attention_step = 1;
  // What a layer is. `kind` is a family's own number, from which its rules work out the rest.
  std::int64_t layer = 0, kind = 0, attends = 1, recurrent = 0, other = 0, shares_kv = 0;
  std::int64_t sparse = 0, indexed = 0, hashed = 0, compression = 0;
};

using Dim = std::int64_t Dims::*;
// A Dim, or a formula. A product of more than two sizes could overflow.
using Count = std::function<std::int64_t(const Dims&)>;

// Where config.json gives a Dim. A key that is present beats any fallback; otherwise the last
// counts. One without a name is a constant, and a dot in a name leads into an object.
struct Key {
  Dim dim;
  std::string_view name;
  std::optional<std::int64_t> fallback{};  // Without one, the key is needed.
  bool is_flag = false;
};

// Sets a Dim of each layer: to `value`, or else by the config's `key` if that is present. The key
// has a word or a letter for each layer; or, without `words`, the numbers of some layers.
struct Rule {
  Dim dim;
  Count value{};
  std::string_view key{};
  std::vector<std::pair<std::string_view, std::int64_t>> words{};
};

// `units` times `each`. Ranks take whole units.
struct Size {
  Dim units = &Dims::one;
  Count each = &Dims::one;
};

enum class Role : std::uint8_t {
  linear,     // Quantized on request.
  sensitive,  // The output head, routers and gates: FP8 only if the checkpoint has them so.
  embedding,
  vector,  // Never FP8, and of any rank. Its name is the tensor's own.
  unused,  // Some checkpoints have it, though the model doesn't.
};

enum class Split : std::uint8_t { none, rows, columns, padded_rows };

// Members of one name that follow each other are parts of one tensor.
struct MemberSpec {
  std::string name;  // In the checkpoint. "#" stands for an expert's number.
  Size rows;
  bool repeats = false;        // It is the member before it once more.
  std::string stacked_name{};  // If a checkpoint may stack this member alone.
};

struct ModuleSpec {
  [[nodiscard]] bool is_in(const Dims& dims) const {
    return std::ranges::all_of(when, [&](const Count& holds) { return holds(dims) != 0; });
  }

  std::string name;  // In the shard.
  Role role = Role::linear;
  Split split = Split::none;
  std::vector<MemberSpec> members{};
  Size columns{};
  Dim bias = nullptr;
  std::vector<Count> tail{};  // A vector's further axes.
  std::vector<Count> when{};
  std::optional<DType> dtype{};  // Whatever the model's, unless the checkpoint has it in another.
  bool fused_on_disk = false;
  std::string stacked_name{};  // Of experts: the checkpoint's name for them all in one tensor.
};

using Keys = std::vector<Key>;
using Rules = std::vector<Rule>;
using Specs = std::vector<ModuleSpec>;
// From another spelling to the tables'. They apply in order.
using Renames = std::vector<std::pair<std::string_view, std::string_view>>;

// What most families have after their layers.
Specs final_norm();

struct Family {
  std::vector<std::string_view> model_types;
  std::string_view architecture;
  Keys keys;
  Specs layer;
  Rules rules{};
  Specs last = final_norm();
  Renames renames{};   // Anywhere in a name, which is taken to begin and end with a dot.
  Renames prefixes{};  // At the start of a name.
  std::string_view attention = "self_attn.";  // Where a layer's KV scales are.
  // A pattern for modules that always stay wide, under the other names that transformers has.
  std::string_view always_wide{};
  bool takes_per_layer_config = false;
};

// A model around a text model, whose keys are under text_config or else beside the wrapper's own.
struct Wrapper {
  std::string_view model_type;
  std::string_view text_type;
  bool any_text = false;   // text_config's own model_type counts.
  bool text_ties = false;  // So does its tie_word_embeddings, and not the wrapper's.
};

// kvlane's own key, for a checkpoint that departs from its family in Dims::transposed.
inline constexpr std::string_view kTransposedKey = "kvlane_transposed_experts";

std::span<const Family> families();
std::span<const Wrapper> wrappers();
// What a wrapper puts before the text model's names, and the first words of its other tensors'.
const Renames& wrapper_prefixes();
std::span<const std::string_view> towers();
// What every family begins and ends with.
const ModuleSpec& embedding_spec();
const ModuleSpec& head_spec();

}  // namespace kvlane::weights
