#pragma once

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <random>

#include <fmt/core.h>

#include "kvlane/weights.h"
#include "tests/support/results.h"
#include "weights/read/safetensors.h"

namespace kvlane::test {

// A synthetic Mixtral of one layer and two experts.
struct Checkpoint {
  Checkpoint(std::int64_t hidden, std::int64_t width, std::mt19937& random) {
    std::filesystem::create_directories(folder);
    std::ofstream(folder / "config.json") << fmt::format(
        R"({{"model_type": "mixtral", "num_hidden_layers": 1, "hidden_size": {}, "head_dim": 32,
             "intermediate_size": {}, "num_attention_heads": 4, "num_key_value_heads": 2,
             "num_local_experts": 2, "vocab_size": 9, "dtype": "float32"}})",
        hidden, width);
    const auto add = [&](const std::string& tensor, const weights::Shape& shape) {
      std::vector<float>& data = values[tensor];
      data.resize(weights::count_elements(shape));
      std::ranges::generate(data,
                            [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
      tensors[tensor] = {.data = data.data(), .dtype = DType::float32, .shape = shape};
    };
    const std::string layer = "model.layers.0.";
    for (const char* table : {"model.embed_tokens.weight", "lm_head.weight"})
      add(table, {9, hidden});
    add("model.norm.weight", {hidden});
    add(layer + "input_layernorm.weight", {hidden});
    add(layer + "post_attention_layernorm.weight", {hidden});
    add(layer + "self_attn.q_proj.weight", {128, hidden});
    add(layer + "self_attn.k_proj.weight", {64, hidden});
    add(layer + "self_attn.v_proj.weight", {64, hidden});
    add(layer + "self_attn.o_proj.weight", {hidden, 128});
    add(layer + "block_sparse_moe.gate.weight", {2, hidden});
    for (const char* expert : {"block_sparse_moe.experts.0.", "block_sparse_moe.experts.1."}) {
      add(layer + expert + "w1.weight", {width, hidden});
      add(layer + expert + "w3.weight", {width, hidden});
      add(layer + expert + "w2.weight", {hidden, width});
    }
    must(weights::write_safetensors(folder / "model.safetensors", tensors, {}));
  }
  ~Checkpoint() { std::filesystem::remove_all(folder); }

  FilePath folder = FilePath(testing::TempDir()) / fmt::format("kvlane-weights-{}", getpid());
  std::map<std::string, std::vector<float>> values;
  std::map<std::string, TensorView> tensors;
};

}  // namespace kvlane::test
