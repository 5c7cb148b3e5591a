#include <algorithm>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/error.h"
#include "kvlane/weights.h"
#include "weights/plan/config.h"

namespace kvlane {
namespace weights {
namespace {

std::string describe(const Scheme& scheme, Activations activations) {
  std::string text = fmt::format("FP8 weights per {}", name_of(scheme.granularity));
  if (scheme.has_blocks()) {
    text += fmt::format(" of {}x{}", scheme.block.rows, scheme.block.columns);
  }
  if (scheme.power_of_two) text += " with power-of-two scales";
  if (scheme.granularity == Granularity::group) text += " (MXFP8)";
  text += fmt::format(", {} activations", name_of(activations));
  if (activations == Activations::dynamic && scheme.activation_group != 0)
    text += fmt::format(" in groups of {}", scheme.activation_group);
  if (scheme.activation_scale_ub) text += fmt::format(" up to {}", *scheme.activation_scale_ub);
  return text;
}

// One entry for each kind of module, with "*" for all layers, or else a list such as "{0,79}".
std::vector<std::string> list_unquantized(const Blueprint& blueprint) {
  constexpr std::string_view kPrefix = "model.layers.";
  struct Kind {
    std::vector<std::string> wide_layers;
    bool any_fp8 = false;
  };
  std::vector<std::string> names;
  std::map<std::string, Kind> kinds;
  for (const ShardModule& module : blueprint.modules) {
    if (!module.name.starts_with(kPrefix)) {
      const std::string_view tower = tower_of(blueprint.model, module.name);
      const std::string_view name = tower.empty() ? module.name : tower;
      if (!module.format.scheme && std::ranges::count(names, name) == 0) names.emplace_back(name);
      continue;
    }
    const std::size_t dot = module.name.find('.', kPrefix.size());
    Kind& kind = kinds[module.name.substr(dot)];
    kind.any_fp8 |= module.format.scheme.has_value();
    if (!module.format.scheme)
      kind.wide_layers.push_back(module.name.substr(kPrefix.size(), dot - kPrefix.size()));
  }
  for (const auto& [rest, kind] : kinds) {
    if (kind.wide_layers.empty()) continue;
    const std::string layers =
        kind.any_fp8 ? fmt::format("{{{}}}", fmt::join(kind.wide_layers, ",")) : "*";
    names.push_back(fmt::format("{}{}{}", kPrefix, layers, rest));
  }
  return names;
}

// Those at which the same request succeeds.
std::vector<std::int64_t> list_tp_sizes(const Blueprint& blueprint, Request request) {
  Formats formats;
  for (const ShardModule& module : blueprint.modules) formats.modules.push_back(module.format);
  std::vector<std::int64_t> sizes;
  for (std::int64_t size = 1; size <= blueprint.model.dims.heads; ++size) {
    request.ranks.tp_rank = 0;
    request.ranks.tp_size = size;
    const auto modules = split_model(blueprint.model, request.ranks);
    if (modules && Blueprint::make(blueprint.model, *modules, formats, request))
      sizes.push_back(size);
  }
  return sizes;
}

// A compressed layer keeps a window of latents, and a latent and a key for each group of tokens.
Result<std::int64_t> count_kv_elements(const Model& model, const Ranks& ranks) {
  std::int64_t sum = 0;
  for (const Dims& dims : model.layers) {
    if (dims.attends == 0 || dims.shares_kv != 0) continue;
    KVLANE_ASSIGN(const Range heads, held_units(dims, &Dims::kv_heads, ranks));
    const std::int64_t own = dims.kv_rank != 0 ? dims.kv_rank + dims.rope_size
                                               : heads.count * (dims.head_size + dims.value_size);
    const std::int64_t index = dims.indexed * dims.index_size;
    sum += own + (dims.compression == 0 ? index : (own + index) / dims.compression);
  }
  return sum;
}

Result<ModelInfo> inspect(const FilePath& folder, const ShardOptions& options) {
  KVLANE_ASSIGN(const Request request, Request::parse(options));
  KVLANE_ASSIGN(const Config config, Config::read(folder));
  KVLANE_ASSIGN(const Blueprint blueprint, config.plan_empty(request));
  KVLANE_ASSIGN(const std::int64_t kv_elements, count_kv_elements(blueprint.model, request.ranks));
  ModelInfo info{.model_type = blueprint.model.type,
                 .layers = blueprint.model.dims.layers,
                 .dtype = blueprint.model.dtype,
                 .dialect = config.declared().dialect,
                 .kv_scales = config.declared().kv_scales,
                 .unquantized = list_unquantized(blueprint),
                 .tp_sizes = list_tp_sizes(blueprint, request),
                 .weight_bytes = blueprint.bytes,
                 .kv_bytes_per_token = kv_elements * element_bytes(blueprint.model.dtype),
                 .fp8_kv_bytes_per_token = kv_elements};
  for (const ShardModule& module : blueprint.modules) {
    if (!module.format.scheme) continue;
    std::string scheme =
        describe(*module.format.scheme, blueprint.target.activations_of(module.format));
    if (std::ranges::count(info.schemes, scheme) == 0) info.schemes.push_back(std::move(scheme));
  }
  return info;
}

}  // namespace
}  // namespace weights

Result<ModelInfo> inspect_model(const std::filesystem::path& folder, const ShardOptions& options) {
  return weights::inspect(folder, options);
}

}  // namespace kvlane
