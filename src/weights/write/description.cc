#include "weights/write/description.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/text.h"
#include "io/json.h"
#include "weights/plan/tied_head.h"

namespace kvlane::weights {
namespace {

using Entries = std::set<std::string>;

// Each engine puts its own prefix before a wrapped model's modules, so only a plain name can stand
// as it is. A pattern also covers all experts at once.
std::string entry_for(const Model& model, std::string module) {
  const bool of_expert = take_number(module, ".experts.") || module.find('#') != std::string::npos;
  if (!of_expert && model.prefixes.empty() &&
      plain_name(model, module + ".weight") == module + ".weight") {
    return module;
  }
  // A prediction layer is numbered from 0 again, as the model's first layer is.
  const std::size_t first = std::min<std::size_t>(module.find("mtp."), find_layer(module).first);
  std::string tail = replace_all(module.substr(first), ".", "\\.");
  return "re:.*" + replace_all(std::move(tail), "#", "\\d+") + "$";
}

std::string module_of(const Output& output) {
  const std::string& name = output.source.name();
  return name.substr(0, name.rfind('.'));
}

// Every matrix that an engine would take for FP8, and that is not.
Entries list_ignored(const Blueprint& blueprint, std::span<const Output> outputs) {
  Entries ignored = {"lm_head"};  // Engines have the module even where the files tie it.
  const Model& model = blueprint.model;
  if (model.wrapped) {
    ignored.insert("re:.*lm_head$");
    ignored.insert(fmt::format("re:.*({})", fmt::join(towers(), "|")));
  }
  if (!model.family->always_wide.empty())
    ignored.insert(fmt::format("re:.*{}", model.family->always_wide));
  for (const Output& output : outputs) {
    const Route& route = output.route;
    const std::string name = plain_name(model, output.source.name());
    if (output.scheme || name == kEmbeddingName || name == kHeadName ||
        !tower_of(model, name).empty()) {
      continue;
    }
    if (route.slot == Slot::weight && route.stacked) {
      for (const Member& member : blueprint.modules[route.module].members)
        ignored.insert(entry_for(model, member.name));
    } else if (output.source.shape().size() == 2 && name.ends_with(".weight")) {
      ignored.insert(entry_for(model, module_of(output)));
    }
  }
  return ignored;
}

Json fp8_arguments(std::string_view strategy, bool dynamic) {
  return {{"type", "float"},
          {"num_bits", 8},
          {"symmetric", true},
          {"strategy", strategy},
          {"dynamic", dynamic}};
}

Json describe_group(const Scheme& scheme, const Entries& targets, bool has_experts) {
  Json weights = fp8_arguments(name_of(scheme.granularity), false);
  if (scheme.granularity == Granularity::block)
    weights["block_structure"] = {scheme.block.rows, scheme.block.columns};
  // The engines' experts take a weight scale per tensor only with an input scale per tensor.
  const bool per_tensor = has_experts && scheme.granularity == Granularity::tensor;
  Json inputs = fp8_arguments(per_tensor ? "tensor" : "token", true);
  if (scheme.activation_group != 0)
    inputs.update({{"strategy", "group"}, {"group_size", scheme.activation_group}});
  const bool is_mx = scheme.granularity == Granularity::group;
  if (is_mx) {
    weights.update({{"group_size", kMxGroup}, {"scale_dtype", "torch.uint8"}});
    if (scheme.activation_group != 0) inputs["scale_dtype"] = "torch.uint8";
  }
  if (scheme.activations == Activations::wide) inputs = nullptr;
  return {{"targets", targets},
          {"format", is_mx ? "mxfp8-quantized" : "float-quantized"},
          {"weights", weights},
          {"input_activations", inputs}};
}

// The scheme with the most modules targets the class, and any other names its modules.
Json describe_groups(const Blueprint& blueprint, std::span<const Output> outputs) {
  using Group = std::pair<Scheme, Entries>;
  std::vector<Group> groups;
  for (const Output& output : outputs) {
    if (!output.scheme) continue;
    auto group = std::ranges::find(groups, *output.scheme, &Group::first);
    if (group == groups.end()) group = groups.emplace(group, *output.scheme, Entries());
    group->second.insert(entry_for(blueprint.model, module_of(output)));
  }
  std::ranges::max_element(groups, {}, [](const Group& group) {
    return group.second.size();
  })->second = {"Linear"};
  Json json;
  for (int i = 0; const auto& [scheme, targets] : groups) {
    json[fmt::format("group_{}", i++)] =
        describe_group(scheme, targets, blueprint.model.dims.experts != 0);
  }
  return json;
}

}  // namespace

std::string describe_outputs(Json config, const Blueprint& blueprint,
                             std::span<const Output> outputs) {
  Json section = {{"quant_method", "compressed-tensors"},
                  {"quantization_status", "compressed"},
                  {"config_groups", describe_groups(blueprint, outputs)},
                  {"ignore", list_ignored(blueprint, outputs)}};
  for (const Json& group : field(section, "config_groups")) {
    const Json& format = group["format"];
    section["format"] = section.value("format", format) == format ? format : "mixed-precision";
  }
  if (std::ranges::any_of(blueprint.modules, [](const auto& m) { return m.format.shared_scale; }))
    section[kSharedScalesKey] = true;
  if (blueprint.kv_scales_announced) {
    section["kv_cache_scheme"] =
        fp8_arguments(blueprint.kv_scales_per_head ? "attn_head" : "tensor", false);
  }
  config["quantization_config"] = std::move(section);
  config.erase("compression_config");
  config.erase("transformers_weights");
  if (field(config, "text_config").is_object()) config["text_config"].erase("quantization_config");
  // Engines would guess it from the files, whose dtypes now mislead. The first module is the
  // embedding.
  if (field(config, "dtype").is_null() && field(config, "torch_dtype").is_null())
    config["dtype"] = name(blueprint.modules.front().layout.dtype);
  return dump_for_python(config);
}

}  // namespace kvlane::weights
