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
    {".vision_tower.vision_model.", ".vision_tower."},
    {".#.w1.", ".#.gate_proj."},
    {".#.w3.", ".#.up_proj."},
    {".#.w2.", ".#.down_proj."},
});

// Where the shape leaves a doubt, the model decides.
bool is_transposed(const Shape& shape, std::int64_t rows, std::int64_t columns, const Dims& dims) {
  if (shape.size() != 3 || (dims.transposed == 0 && dims.either_way == 0)) return false;
  const auto [least, most] = std::minmax(shape[1], shape[2]);
  if (least == 1 && most == rows) return shape[2] == rows;  // A scale for each channel.
  if (dims.either_way == 0 || least == most || rows == columns) return dims.transposed != 0;
  return (shape[1] > shape[2]) != (rows > columns);
}

std::string_view without_model(std::string_view name) {
  constexpr std::string_view kModel = "model.";
  return name.starts_with(kModel) ? name.substr(kModel.size()) : name;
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

std::string without_wrappers(std::string name) {
  name.insert(0, 1, '.');
  for (const std::string_view wrapper : kWrappers) {
    for (auto at = name.find(wrapper); at != std::string::npos; at = name.find(wrapper, at))
      name.erase(at, wrapper.size() - 1);
  }
  return name.erase(0, 1);
}

std::string plain_name(const Model& model, std::string name) {
  name = without_wrappers(std::move(name));
  for (const auto& [theirs, ours] : model.prefixes) {
    if (name.starts_with(theirs)) name.replace(0, theirs.size(), ours);
  }
  const bool bare =
      name.starts_with("layers.") || name.starts_with("embed_tokens.") || name == "norm.weight";
  return bare ? "model." + name : name;
}

std::string_view tower_of(const Model& model, std::string_view name) {
  const std::string_view rest = without_model(name);
  const std::string_view first = rest.substr(0, rest.find('.'));
  if (!model.wrapped || std::ranges::count(towers(), first) == 0) return {};
  return name.substr(0, name.size() - rest.size() + first.size());
}

std::vector<Form> list_tower(const Model& model, std::span<const Source> tensors) {
  std::vector<Form> tower;
  if (!model.wrapped) return tower;
  for (const Source& tensor : tensors) {
    std::string name = plain_name(model, tensor.name());
    if (!tower_of(model, name).empty())
      tower.push_back({std::move(name), tensor.dtype(), tensor.shape()});
  }
  return tower;
}

Names::Names(const Model& model, const std::vector<Module>& modules) : model_(model) {
  for (std::int64_t i = 0; const Module& module : modules) add_module(module, i++);
  for (const Dims& layer : model.layers) add_layer(layer);
}

std::string Names::canonical(std::string name) const {
  // A tower lies beside the text model's "model.", or within it.
  name = fmt::format(".{}.", tower_of(model_, name).empty() ? name : without_model(name));
  const auto rename = [&](const auto& renames) {
    for (const auto& [other, usual] : renames) {
      const std::size_t at = name.find(other);
      if (at != std::string::npos) name.replace(at, other.size(), usual);
    }
  };
  rename(kSynonyms);
  rename(model_.family->renames);
  return name;
}

void Names::add_module(const Module& module, std::int64_t index) {
  const std::int64_t count = std::ssize(module.members);
  const Range all_experts{0, std::max<std::int64_t>(module.experts, 1)};
  if (module.is_vector()) {
    entries_[canonical(module.name)] = {{Slot::vector, index, {0, count}}};
    return;
  }
  for (Range run{0, 1}; run.first < count; run = {run.end(), 1}) {
    const Member& member = module.members[run.first];
    while (run.end() < count && module.members[run.end()].name == member.name) ++run.count;
    add_matrix(member.name, module, {Slot::weight, index, run});
    if (!member.stacked_name.empty())
      add_matrix(member.stacked_name, module, {Slot::weight, index, run, all_experts, true});
  }
  Route whole{Slot::weight, index, {0, count}, all_experts, module.experts != 0};
  add_matrix(module.fused_name, module, whole);
  whole.stands_in = module.role == Role::embedding && model_.dims.tied != 0;
  if (whole.stands_in) add_matrix("lm_head", module, whole);
}

void Names::add_matrix(const std::string& name, const Module& module, const Route& route) {
  Entry entry{route, module.rows_of(route.members), module.columns};
  const auto add = [&](std::string_view suffix, Slot slot) {
    entry.route.slot = slot;
    entries_[canonical(name + std::string(suffix))] = entry;
  };
  for (const auto& [suffix, slot] : kSuffixes) add(suffix, slot);
  if (module.has_bias) add(".bias", Slot::vector);
  if (!route.stacked) return;
  for (const auto& [suffix, slot] : kStackedSuffixes) add(suffix, slot);
}

void Names::add_layer(const Dims& layer) {
  const std::string prefix = layer_prefix(layer.layer);
  for (const ModuleSpec& spec : model_.family->layer) {
    if (spec.role != Role::unused || !spec.is_in(layer)) continue;
    for (const auto& [suffix, slot] : kSuffixes) {
      entries_[canonical(prefix + spec.name + std::string(suffix))] = {
          {.reason = "skipped, as their layers use an earlier layer's KV"}};
    }
  }
  if (layer.attends == 0) return;
  for (const auto& [spelling, which] : kKvSpellings) {
    entries_[canonical(fmt::format("{}{}{}", prefix, model_.family->attention, spelling))] = {
        {Slot::kv_scale, layer.layer, which}};
  }
}

std::optional<Names::Entry> Names::look_up(std::string name) const {
  if (name.find('#') != std::string::npos) return std::nullopt;
  const std::optional<std::int64_t> expert = take_number(name, ".experts.");
  const auto found = entries_.find(canonical(std::move(name)));
  if (found == entries_.end() || expert.value_or(-1) >= model_.dims.experts) return std::nullopt;
  Entry entry = found->second;
  entry.route.experts.first = expert.value_or(0);
  return entry;
}

std::optional<std::string_view> Names::reason_to_skip(std::string name) const {
  if (model_.tower.empty() && !tower_of(model_, name).empty())
    return "skipped, as the shard was made from files without a tower";
  const Dims& dims = model_.dims;
  const std::int64_t layer = take_number(name, "model.layers.").value_or(-1);
  if ((layer >= dims.layers && layer < dims.layers + dims.extra_layers) ||
      without_model(name).starts_with("mtp.")) {
    return "skipped, as a prediction layer after num_hidden_layers";
  }
  for (const auto& [ending, reason] : kSkippedEndings) {
    if (name.ends_with(ending)) return reason;
  }
  return std::nullopt;
}

// The way out for an unknown name, if there is one.
std::string Names::advise(const std::string& name) const {
  for (const std::string_view mark : kAdapterMarks) {
    if (name.find(mark) == std::string::npos) continue;
    return "; it is of a model with an adapter, which PEFT's merge_and_unload() merges. If the "
           "weights hold the adapter already, leave its tensors out and strip \".base_layer\"";
  }
  for (auto dot = name.find('.'); dot < kMaxLabelBytes; dot = name.find('.', dot + 1)) {
    if (look_up(plain_name(model_, name.substr(dot + 1))))
      return fmt::format("; if it is this model's, strip {}", quote(name.substr(0, dot + 1)));
  }
  return "";
}

Result<Route> Names::find(const Source& source) const {
  const std::string name = plain_name(model_, source.name());
  if (std::optional<Entry> entry = look_up(name)) {
    auto& [route, rows, columns] = *entry;
    route.transposed = route.stacked && is_transposed(source.shape(), rows, columns, model_.dims);
    return route;
  }
  if (const auto reason = reason_to_skip(name)) return Route{.reason = *reason};
  if (name.ends_with("_zero_point")) return Route{.slot = Slot::zero_point};
  return fail(ErrorKind::mismatch, "{} is unknown: the model of config.json has no such tensor{}",
              source.label(), advise(source.name()));
}

}  // namespace kvlane::weights
