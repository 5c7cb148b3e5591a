// The pieces that families' layers are made of. Each is split among ranks as vLLM splits it.
#pragma once

#include <string>
#include <vector>

#include "weights/plan/families.h"

namespace kvlane::weights::table {

using Name = std::string;

template <class T>
std::vector<T> operator+(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Specs when(const Count& condition, Specs specs);
Specs unless(const Count& condition, Specs specs);
Specs in_dtype(DType dtype, Specs specs);
Specs fused_on_disk(Specs specs);

// A module of one member.
Specs matrix(const Name& name, Role role, Split split, const Size& rows, const Size& columns,
             Dim bias = nullptr);
Specs vector(const Name& name, const Size& size, Split split = Split::none,
             std::vector<Count> tail = {});
// Each is NAME.weight, of the hidden size.
Specs norms(std::initializer_list<Name> names);

// Attention, without norms. `in` is its module's name, with a dot.
Specs grouped_attention(const Name& in = "self_attn.");
Specs head_norms();
Specs full_qk_norms(Split split);
Specs gemma4_attention();
Specs minimax_indexed_attention();
Specs latent_attention();
Specs indexer();
Specs compressed_attention();

// Recurrent layers.
Specs delta_net(bool interleaved);
Specs mamba2(const Name& in);

// What follows attention.
Specs gated_mlp(const Name& in, Dim width);
Specs plain_mlp(const Name& in, Dim width);
Specs router(const Name& name);
Specs router_bias(const Name& name);
// `in` is their name in the shard, and `stored` that in the checkpoint.
struct ExpertNames {
  Name in = "mlp.experts.";
  Name stored = in;
  Name gate = "gate_proj", up = "up_proj", down = "down_proj";
};
// Without a gate's name they have none.
Specs experts(const ExpertNames& names = {});

// DeepSeek-V4 mixes several residual streams. Its tensors are NAMEfn, NAMEbase and NAMEscale.
Specs stream_mixer(const Name& name, const Count& rows, std::int64_t scales);

}  // namespace kvlane::weights::table
