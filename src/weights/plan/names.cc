#include "weights/plan/names.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::weights {
namespace {

constexpr auto kSuffixes = std::to_array<std::pair<std::string_view, Slot>>({
    {".weight", Slot::weight},
    {".weight_scale", Slot::scale},
    {".weight_scale_inv", Slot::scale},
    {".input_scale", Slot::input_scale},
    {".activation_scale", Slot::input_scale},
});

// Of a tensor of stacked experts, which belongs to no module.
constexpr auto kStackedSuffixes = std::to_array<std::pair<std::string_view, Slot>>({
    {"", Slot::weight},
    {"_scale", Slot::scale},
    {"_scale_inv", Slot::scale},
    {"_weight_scale", Slot::scale},
    {"_input_scale", Slot::input_scale},
    {"_activation_scale", Slot::input_scale},
});

constexpr Range kQ{0, 1};
constexpr Range kK{1, 1};
constexpr Range kV{2, 1};
constexpr auto kKvSpellings = std::to_array<std::pair<std::string_view, Range>>({
    {"kv_scale", {1, 2}},
    {"attn.kv_scale", {1, 2}},
    {"q_scale", kQ},
    {"attn.q_scale", kQ},
    {"q_proj.q_scale", kQ},
    {"q_proj.output_scale", kQ},
    {"qkv_proj.q_scale", kQ},
    {"k_scale", kK},
    {"attn.k_scale", kK},
    {"k_proj.k_scale", kK},
    {"k_proj.output_scale", kK},
    {"qkv_proj.k_scale", kK},
    {"v_scale", kV},
    {"attn.v_scale", kV},
    {"v_proj.v_scale", kV},
    {"v_proj.output_scale", kV},
    {"qkv_proj.v_scale", kV},
});

constexpr std::string_view kRotary = "skipped, as RoPE is computed from the config";
constexpr std::string_view kUnused = "skipped, as a shard has no place for such statistics";
constexpr auto kSkippedEndings = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"rotary_emb.inv_freq", kRotary},
    {"rotary_emb.cos_cached", kRotary},
    {"rotary_emb.sin_cached", kRotary},
    {"._amax", kUnused},
    {".input_scale_ub", kUnused},
    {".prob_output_scale", kUnused},
    {".prob_scale", kUnused},
});

// Of DistributedDataParallel, torch.compile, activation checkpointing, FSDP and PEFT.
constexpr auto kWrappers =
    std::to_array<std::string_view>({".module.", "._orig_mod.", "._checkpoint_wrapped_module.",
                                     "._fsdp_wrapped_module.", ".base_model.model."});

constexpr auto kAdapterMarks = std::to_array<std::string_view>(
    {".lora_", ".base_layer.", ".modules_to_save.", ".original_module."});

constexpr auto kSynonyms = std::to_array<std::pair<std::string_view, std::string_view>>({
    {".block_sparse_moe.", ".mlp."},
    {".#.w1.", ".#.gate_proj."},
    {".#.w3.", ".#.up_proj."},
    {".#.w2.", ".#.down_proj."},
});

std::string canonical(std::string name) {
  for (const auto& [synonym, usual] : kSynonyms) {
    const std::size_t at = name.find(synonym);
    if (at != std::string::npos) name.replace(at, synonym.size(), usual);
  }
  return name;
}

}  // namespace

std::optional<std::int64_t> take_number(std::string& name, std::string_view marker) {
  const std::size_t found = name.find(marker);
  if (found == std::string::npos) return std::nullopt;
  const std::size_t at = found + marker.size();
  const std::size_t length = name.find('.', at) - at;
  const auto number = parse_integer<std::uint32_t>(std::string_view(name).substr(at, length));
  if (number) name.replace(at, length, 1, '#');
  return number;
}

std::string plain_name(std::string name) {
  name.insert(0, 1, '.');
  for (const std::string_view wrapper : kWrappers) {
    for (auto at = name.find(wrapper); at != std::string::npos; at = name.find(wrapper, at))
      name.erase(at, wrapper.size() - 1);
  }
  const bool bare =
      name.starts_with(".layers.") || name.starts_with(".embed_tokens.") || name == ".norm.weight";
  return bare ? "model" + name : name.substr(1);
}

Names::Names(const Model& model, const std::vector<Module>& modules)
    : experts_(model.dims.experts), skipped_layers_{model.dims.layers, model.dims.extra_layers} {
  for (std::int64_t i = 0; const Module& module : modules) {
    Route route{.module = i++};
    if (module.is_vector()) {
      route.slot = Slot::vector;
      routes_[canonical(module.name)] = route;
      continue;
    }
    for (const Member& member : module.members) {
      add_module(member.name, route, module.has_bias);
      ++route.members.first;
    }
    route.members = {0, std::ssize(module.members)};
    route.stacked = module.experts != 0;
    route.experts = {0, std::max<std::int64_t>(module.experts, 1)};
    add_module(module.fused_name, route, module.has_bias);
    if (module.role == Role::embedding && model.dims.tied != 0) {
      route.stands_in = true;
      add_module("lm_head", route, /*has_bias=*/false);
    }
  }
  for (std::int64_t layer = 0; layer < model.dims.layers; ++layer) {
    for (const auto& [spelling, which] : kKvSpellings) {
      routes_[fmt::format("{}self_attn.{}", layer_prefix(layer), spelling)] = {Slot::kv_scale,
                                                                               layer, which};
    }
  }
}

void Names::add_module(const std::string& name, Route route, bool has_bias) {
  const auto add = [&](std::string_view suffix, Slot slot) {
    route.slot = slot;
    routes_[canonical(name + std::string(suffix))] = route;
  };
  for (const auto& [suffix, slot] : kSuffixes) add(suffix, slot);
  if (has_bias) add(".bias", Slot::vector);
  if (!route.stacked) return;
  for (const auto& [suffix, slot] : kStackedSuffixes) add(suffix, slot);
}

std::optional<Route> Names::look_up(std::string name) const {
  if (name.find('#') != std::string::npos) return std::nullopt;
  const std::optional<std::int64_t> expert = take_number(name, ".experts.");
  const auto found = routes_.find(canonical(name));
  if (found == routes_.end() || expert.value_or(-1) >= experts_) return std::nullopt;
  Route route = found->second;
  route.experts.first = expert.value_or(0);
  return route;
}

// The way out for an unknown name, if there is one.
std::string Names::advise(const std::string& name) const {
  for (const std::string_view mark : kAdapterMarks) {
    if (name.find(mark) == std::string::npos) continue;
    return "; it is of a model with an adapter, which PEFT's merge_and_unload() merges. If the "
           "weights hold the adapter already, leave its tensors out and strip \".base_layer\"";
  }
  for (auto dot = name.find('.'); dot < kMaxLabelBytes; dot = name.find('.', dot + 1)) {
    if (look_up(plain_name(name.substr(dot + 1))))
      return fmt::format("; if it is this model's, strip {}", quote(name.substr(0, dot + 1)));
  }
  return "";
}

Result<Route> Names::find(const Source& source) const {
  std::string name = plain_name(source.name());
  if (const std::optional<Route> route = look_up(name)) return *route;
  const std::int64_t layer = take_number(name, "model.layers.").value_or(-1);
  if (layer >= skipped_layers_.first && layer < skipped_layers_.end())
    return Route{.reason = "skipped, as a prediction layer after num_hidden_layers"};
  if (name.ends_with("_zero_point")) return Route{.slot = Slot::zero_point};
  for (const auto& [ending, reason] : kSkippedEndings) {
    if (name.ends_with(ending)) return Route{.reason = reason};
  }
  return fail(ErrorKind::mismatch, "{} is unknown: the model of config.json has no such tensor{}",
              source.label(), advise(source.name()));
}

}  // namespace kvlane::weights
