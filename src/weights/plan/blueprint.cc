#include "weights/plan/blueprint.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "kernels/marlin.h"

namespace kvlane::weights {
namespace {

constexpr std::int64_t kMaxShardBytes = std::int64_t{1} << 48;
// Marlin's locks: up to four for each of a GPU's multiprocessors.
constexpr std::int64_t kMarlinWorkspace = 1024;

TensorId add_tensor(TensorSpec spec, Blueprint& blueprint) {
  blueprint.bytes += std::min(spec.bytes(), kMaxShardBytes + 1);
  blueprint.tensors.push_back(std::move(spec));
  return blueprint.tensors.size() - 1;
}

void add_tensors(ShardModule& module, Blueprint& blueprint) {
  const Layout& layout = module.layout;
  const bool padded = layout.rows != module.local_rows() ||
                      layout.columns != module.held_columns.count ||
                      module.members[0].held.count != module.members[0].local_rows;
  const auto add = [&](std::string_view suffix, DType dtype, Shape shape) {
    if (module.experts != 0) shape.insert(shape.begin(), module.held_experts.count);
    if (shape.empty()) shape = {1};
    return add_tensor({module.tensor_name(suffix), dtype, shape, padded}, blueprint);
  };
  if (module.is_vector() || module.has_bias) {
    Shape shape = module.tail;
    shape.insert(shape.begin(), layout.rows);
    module.vector = add("bias", layout.vector_dtype, shape);
  }
  if (module.is_vector()) return;
  if (layout.marlin) {
    const std::int64_t words = layout.rows * marlin::kTileColumns / element_bytes(DType::int32);
    module.weight = add("weight", DType::int32, {layout.columns / marlin::kTileColumns, words});
  } else {
    module.weight = add("weight", layout.dtype, {layout.rows, layout.columns});
  }
  if (!module.format.scheme) return;
  Shape grid{layout.grid_rows, layout.grid_columns};
  if (module.format.shared_scale) grid = {1};
  if (layout.marlin) grid = {layout.grid_columns, layout.grid_rows};
  module.scale = add("weight_scale", layout.scale_dtype, grid);
  if (module.format.scheme->activations == Activations::fixed) {
    module.input_scale = add("input_scale", DType::float32, {});
    blueprint.tensors.back().padded |= !blueprint.needs_input_scale(module);
  }
}

Result<> add_kv_scales(Blueprint& blueprint) {
  const Model& model = blueprint.model;
  for (const Dims& dims : model.layers) {
    if (dims.attends == 0) continue;
    KVLANE_ASSIGN(const Range heads, held_units(dims, &Dims::heads, blueprint.ranks));
    KVLANE_ASSIGN(const Range kv_heads, held_units(dims, &Dims::kv_heads, blueprint.ranks));
    const auto add = [&](char which, Range held) {
      return add_tensor(
          {fmt::format("{}{}{}_scale", layer_prefix(dims.layer), model.family->attention, which),
           DType::float32,
           {blueprint.kv_scales_per_head ? held.count : 1}},
          blueprint);
    };
    blueprint.kv_scales[dims.layer] = {add('q', heads), add('k', kv_heads), add('v', kv_heads)};
  }
  return {};
}

}  // namespace

Result<Blueprint> Blueprint::make(const Model& model, const std::vector<Module>& modules,
                                  const Formats& formats, const Request& request) {
  KVLANE_ASSIGN(const Target target, Target::choose(request, model, formats));
  Blueprint blueprint{model,
                      request.ranks,
                      target,
                      Names(model, modules),
                      formats.kv_scales_per_head,
                      formats.kv_scales_announced};
  for (std::size_t i = 0; i < modules.size(); ++i) {
    KVLANE_ASSIGN(const Layout layout, Layout::of(modules[i], formats.modules[i], target));
    blueprint.modules.push_back({modules[i], formats.modules[i], layout});
    add_tensors(blueprint.modules.back(), blueprint);
    if (blueprint.bytes > kMaxShardBytes) {
      return fail(ErrorKind::exhausted, "the shard would be larger than the limit of {}",
                  format_bytes(kMaxShardBytes));
    }
  }
  KVLANE_TRY(add_kv_scales(blueprint));
  if (target.marlin) {
    add_tensor({"marlin_workspace", DType::int32, {kMarlinWorkspace}, true}, blueprint);
  }
  return blueprint;
}

}  // namespace kvlane::weights
