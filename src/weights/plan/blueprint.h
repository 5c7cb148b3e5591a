// All that is fixed about a shard before its first byte is read.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "weights/plan/layout.h"
#include "weights/plan/names.h"

namespace kvlane::weights {

struct TensorSpec {
  [[nodiscard]] std::int64_t bytes() const { return count_elements(shape) * element_bytes(dtype); }

  std::string name;
  DType dtype = DType::float32;
  Shape shape{};
  bool padded = false;  // Some of it is never written, and must be zero.
};

using TensorId = std::size_t;

struct ShardModule : Module {
  Format format;
  Layout layout;
  std::optional<TensorId> weight{};
  std::optional<TensorId> scale{};
  std::optional<TensorId> input_scale{};
  std::optional<TensorId> vector{};
};

struct Blueprint {
  static Result<Blueprint> make(const Model& model, const std::vector<Module>& modules,
                                const Formats& formats, const Request& request);

  // A weight-only path leaves the module's input scales unused, so they can't hold up a load.
  [[nodiscard]] bool needs_input_scale(const ShardModule& module) const {
    return target.activations_of(module.format) == Activations::fixed;
  }

  Model model;
  Ranks ranks;
  Target target;
  Names names;
  bool kv_scales_per_head = false;
  bool kv_scales_announced = false;
  std::vector<ShardModule> modules{};
  std::map<std::int64_t, std::array<TensorId, 3>> kv_scales{};  // By layer: q, k and v.
  std::vector<TensorSpec> tensors{};
  std::int64_t bytes = 0;
};

}  // namespace kvlane::weights
