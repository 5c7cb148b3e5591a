// Safetensors files, as checkpoints and as shard files; and configs, with their quantization.
#include "kvlane/weights.h"

#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "core/error.h"
#include "core/text.h"
#include "tests/fuzz/folder.h"
#include "tests/fuzz/targets.h"
#include "weights/read/safetensors.h"

namespace kvlane::fuzz {
namespace {

constexpr std::string_view kLlama =
    R"("model_type":"llama","hidden_size":16,"intermediate_size":16,"num_attention_heads":2,)"
    R"("num_hidden_layers":1,"vocab_size":8,"tie_word_embeddings":true)";
constexpr std::string_view kDeepSeek =
    R"("model_type":"deepseek_v3","hidden_size":256,"intermediate_size":256,"vocab_size":8,)"
    R"("num_attention_heads":2,"num_hidden_layers":2,"first_k_dense_replace":1,"kv_lora_rank":128,)"
    R"("q_lora_rank":128,"qk_nope_head_dim":128,"qk_rope_head_dim":64,"v_head_dim":128,)"
    R"("n_routed_experts":4,"n_shared_experts":1,"moe_intermediate_size":256,"dtype":"bfloat16")";

template <class T>
bool check(const Result<T>& result) {
  KVLANE_ASSERT(result || printable(result.error().message) == result.error().message);
  return result.has_value();
}

const Folder& model() {
  static const Folder folder;
  [[maybe_unused]] static const path config =
      folder.write("config.json", fmt::format("{{{}}}", kLlama));
  return folder;
}

// So that a header can change its length, an input may be "DATA_BYTES HEADER". Any other is a file.
bool run_safetensors(std::string_view input) {
  std::string bytes(input);
  const std::size_t space = input.find(' ');
  if (const auto data = parse_integer<std::uint16_t>(input.substr(0, space));
      data && space < input.size()) {
    const std::uint64_t length = input.size() - space - 1;
    bytes.replace(0, space + 1, reinterpret_cast<const char*>(&length), sizeof length);
    bytes.append(*data, '\x3C');
  }
  const path file = model().write("model.safetensors", bytes);
  if (!check(weights::Safetensors::open(file))) return false;
  return check(load_shard(file, {.threads = 1})) ||
         check(load_shard(model().get(), {.quantization = "fp8", .threads = 1}));
}

std::string as_input(const path& file) {
  std::ostringstream read;
  read << std::ifstream(file).rdbuf();
  const std::string bytes = read.str();
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), sizeof length);
  return fmt::format("{} {}", bytes.size() - sizeof length - length,
                     bytes.substr(sizeof length, length));
}

std::vector<std::string> safetensors_seeds() {
  std::vector<std::uint16_t> values(256, 0x3C3C);
  std::map<std::string, TensorView> tensors;
  const auto add = [&](const std::string& name, const std::vector<std::int64_t>& shape) {
    tensors["model." + name + ".weight"] = {values.data(), DType::bfloat16, {}, shape};
  };
  add("embed_tokens", {8, 16});
  for (const char* name : {"norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"})
    add(name, {16});
  for (const char* name : {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate",
                           "mlp.up", "mlp.down"})
    add(fmt::format("layers.0.{}_proj", name), {16, 16});
  const path file = model().get() / "model.safetensors";
  KVLANE_ASSERT(weights::write_safetensors(file, tensors, {{"format", "pt"}}));
  std::vector seeds{as_input(file)};
  for (const char* layout : {"plain", "marlin"}) {
    const path shard = model().get() / "shard";
    KVLANE_ASSERT(
        load_shard(model().get(), {.quantization = "fp8", .layout = layout}).value().save(shard));
    seeds.push_back(as_input(shard));
  }
  return seeds;
}

// What follows a form feed is the folder's hf_quant_config.json.
bool run_config(std::string_view input) {
  static const Folder folder;
  const std::size_t feed = input.find('\f');
  folder.write("config.json", input.substr(0, feed));
  remove(folder.get() / "hf_quant_config.json");
  if (feed < input.size()) folder.write("hf_quant_config.json", input.substr(feed + 1));
  return check(inspect_model(folder.get(), {}));
}

std::vector<std::string> config_seeds() {
  const auto config = [](std::string_view model, std::string_view quantization) {
    return fmt::format(R"({{{},"quantization_config":{{{}}}}})", model, quantization);
  };
  return {
      config(kDeepSeek,
             R"("quant_method":"fp8","fmt":"e4m3","activation_scheme":"dynamic",)"
             R"("weight_block_size":[128,128],"scale_fmt":"ue8m0","ignored_layers":["lm_head"])"),
      config(kLlama,
             R"("quant_method":"fbgemm_fp8","activation_scale_ub":1200.0, /* saved by hand */)"
             R"("modules_to_not_convert":["*.self_attn","model.layers.0.mlp.down_proj",],)"),
      config(
          kLlama,
          R"("quant_method":"compressed-tensors","format":"float-quantized",)"
          R"("ignore":["re:.*o_proj$"],"config_groups":{"g":{"targets":["Linear"],)"
          R"("weights":{"num_bits":8,"type":"float","strategy":"channel","symmetric":true},)"
          R"("input_activations":{"num_bits":8,"type":"float","strategy":"token","dynamic":true}}},)"
          R"("kv_cache_scheme":{"num_bits":8,"type":"float","strategy":"tensor"})"),
      config(R"("model_type":"gemma4","text_config":{"num_hidden_layers":2,"hidden_size":64,)"
             R"("vocab_size":9,"num_attention_heads":4,"intermediate_size":64,)"
             R"("layer_types":["sliding_attention","full_attention"],"num_kv_shared_layers":1,)"
             R"("per_layer_config":{"1":{"head_dim":8}}})",
             R"("quant_algo":"MIXED_PRECISION",)"
             R"("quantized_layers":{"model.language_model.layers.0.mlp":{"quant_algo":"MXFP8"}})"),
      config(kLlama, R"("quant_method":"modelopt")") +
          "\f"
          R"({"quantization":{"quant_algo":"FP8","kv_cache_quant_algo":"FP8","exclude_modules":["lm_head"]}})"};
}

}  // namespace

Target safetensors() { return {"safetensors", run_safetensors, safetensors_seeds}; }
Target configs() { return {"configs", run_config, config_seeds}; }

}  // namespace kvlane::fuzz
