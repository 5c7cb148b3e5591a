// The model families, as tables: which config keys give their sizes, and which modules they have.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace kvlane::weights {

// A model's sizes and switches. One that a family doesn't have is 0.
struct Dims {
  std::int64_t one = 1;
  std::int64_t layers = 0, extra_layers = 0;
  std::int64_t hidden = 0, vocabulary = 0, tied = 0;
  std::int64_t heads = 0, kv_heads = 0, head_size = 0;
  std::int64_t qkv_bias = 0, output_bias = 0, mlp_bias = 0, qk_norm = 0;
  std::int64_t mlp_width = 0;
  std::int64_t experts = 0, expert_width = 0, shared_experts = 0, shared_width = 0, router_bias = 0;
  std::int64_t dense_layers = 0, sparse_period = 1, sparse_step = 1;
  std::int64_t q_rank = 0, kv_rank = 0, nope_size = 0, rope_size = 0, value_size = 0;
  std::int64_t index_heads = 0, index_size = 0;
  // Worked out from the others.
  std::int64_t untied = 0, full_q = 0, query_size = 0, latent_size = 0, expanded_size = 0;
};

using Dim = std::int64_t Dims::*;

// Where config.json gives a Dim. A key that is present beats any fallback; otherwise the last
// counts. One without a name is a constant.
struct Key {
  Dim dim;
  std::string_view name;
  std::optional<std::int64_t> fallback{};  // Without one, the key is needed.
  bool is_flag = false;
};

// `units` times `each`. Ranks take whole units.
struct Size {
  Dim units = &Dims::one;
  Dim each = &Dims::one;
};

enum class Role : std::uint8_t {
  linear,     // Quantized on request.
  sensitive,  // The output head and routers: FP8 only if the checkpoint has them so.
  embedding,
  vector,  // Its name is the tensor's own.
};

enum class Split : std::uint8_t { none, rows, columns, padded_rows };

struct MemberSpec {
  std::string_view name;  // In the checkpoint. "#" stands for an expert's number.
  Size rows;
};

struct ModuleSpec {
  std::string_view name;  // In the shard.
  Role role = Role::linear;
  Split split = Split::none;
  std::vector<MemberSpec> members{};
  Size columns{};
  Dim bias = nullptr;
  Dim when = &Dims::one;
  bool float32 = false;  // Whatever the model's dtype, unless the checkpoint says otherwise.
  std::string_view stacked_name{};  // Of experts: the checkpoint's name for them all in one tensor.
};

using Specs = std::vector<ModuleSpec>;

struct Family {
  std::vector<std::string_view> model_types;
  std::string_view architecture;
  std::vector<Key> keys;
  Specs attention;  // With the layer's norms.
  Specs dense;
  Specs sparse{};
  Specs indexer{};
  bool fused_on_disk = false;
};

std::span<const Family> families();
// What every family has before and after its layers.
const Specs& first_modules();
const Specs& last_modules();

}  // namespace kvlane::weights
