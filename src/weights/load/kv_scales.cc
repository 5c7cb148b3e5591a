#include "weights/load/kv_scales.h"

#include <algorithm>
#include <span>

#include "core/error.h"
#include "core/text.h"
#include "weights/plan/scales.h"

namespace kvlane::weights {
namespace {

constexpr std::size_t kKey = 1;
constexpr std::size_t kValue = 2;

// For each of `count` heads, the value of the KV head that it attends to.
std::vector<float> spread(std::span<const float> values, std::size_t count) {
  std::vector<float> spread(count);
  for (std::size_t i = 0; i < count; ++i) spread[i] = values[i * values.size() / count];
  return spread;
}

}  // namespace

Result<> KvScales::stage(const Route& route, const Source& source, bool from_checkpoint,
                         Warnings& warnings) {
  const Dims& dims = blueprint_->model.layers[route.module];
  const Dim heads = route.members.first == 0 ? &Dims::heads : &Dims::kv_heads;
  const std::int64_t count = count_elements(source.shape());
  const bool per_head = blueprint_->kv_scales_per_head;
  if (count != 1 && (!per_head || count != dims.*heads)) {
    return fail(ErrorKind::mismatch, "{} has shape {}, but must be one value{}", source.label(),
                format_shape(source.shape()),
                per_head ? fmt::format(", or one for each of {} heads", dims.*heads) : "");
  }
  KVLANE_ASSIGN(std::vector<float> values, source.read_floats());
  // Where calibration never came, tools leave 0, or vLLM's -1.
  for (const float value : values)
    KVLANE_TRY(check_scale(source, value == -1 ? 0 : value, /*or_zero=*/true));
  const bool calibrated = std::ranges::all_of(values, is_divisor);
  KVLANE_ASSIGN(const Range held, held_units(dims, heads, blueprint_->ranks));
  if (count != 1) values = std::vector(values.begin() + held.first, values.begin() + held.end());
  if (per_head) values = spread(values, held.count);
  for (float& value : values)
    value = is_divisor(value) ? value * blueprint_->target.scale_factor() : 1;

  Layer layer = layers_[route.module];
  for (std::int64_t i = route.members.first; i < route.members.end(); ++i) {
    // Some tools write one scale under two spellings.
    if (layer.names[i] == source.name() || (!layer.names[i].empty() && layer.values[i] != values)) {
      return fail(ErrorKind::mismatch, "{} is repeated: {} gave that scale already", source.label(),
                  quote(layer.names[i]));
    }
    layer.values[i] = values;
    layer.names[i] = source.name();
  }
  layer.from_checkpoint |= from_checkpoint;
  layers_[route.module] = std::move(layer);
  if (!calibrated) warnings.add("a KV scale of 0 or -1 is taken as 1.0", source.name());
  return {};
}

Result<> KvScales::write(Storage& storage, Warnings& warnings) const {
  for (const auto& [index, layer] : layers_) {
    const auto& ids = blueprint_->kv_scales.at(index);
    for (const TensorId id : ids) KVLANE_TRY(storage.fetch(id));
    const auto stored = [&](std::size_t i) {
      return std::span(storage.floats(ids[i]), blueprint_->tensors[ids[i]].shape[0]);
    };
    const std::vector<float> old_keys(stored(kKey).begin(), stored(kKey).end());
    const std::vector<float>& keys = layer.values[kKey];
    for (std::size_t i = 0; i < layer.values.size(); ++i) {
      const std::span<float> to = stored(i);
      const bool followed = std::ranges::equal(to, spread(old_keys, to.size()));
      const bool follows =
          layer.values[i].empty() && !keys.empty() && (layer.from_checkpoint || followed);
      if (follows && !followed) {
        warnings.add("replaced by the k scale, as the checkpoint has no other",
                     blueprint_->tensors[ids[i]].name);
      }
      std::ranges::copy(follows ? spread(keys, to.size()) : layer.values[i], to.begin());
    }
  }
  return {};
}

void KvScales::warn_of_absent(Warnings& warnings) const {
  if (!blueprint_->kv_scales_announced) return;
  for (const auto& [index, ids] : blueprint_->kv_scales) {
    const auto found = layers_.find(index);
    const Layer layer = found == layers_.end() ? Layer{} : found->second;
    for (const std::size_t i : {kKey, kValue}) {
      if (!layer.values[i].empty()) continue;
      warnings.add(layer.values[kKey].empty()
                       ? "the config announces KV scales, but these are absent, and so 1.0"
                       : "the config announces KV scales, but these are absent, and so the k scale",
                   blueprint_->tensors[ids[i]].name);
    }
  }
}

}  // namespace kvlane::weights
