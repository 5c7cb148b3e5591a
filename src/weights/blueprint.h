// All that is fixed about a shard before its first byte is read.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "weights/dialects.h"
#include "weights/layout.h"
#include "weights/names.h"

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

  Model model;
  Ranks ranks;
  Target target;
  Names names;
  bool kv_scales_per_head = false;
  std::vector<ShardModule> modules{};
  std::vector<std::array<TensorId, 3>> kv_scales{};  // Each layer's q, k and v.
  std::vector<TensorSpec> tensors{};
  std::int64_t bytes = 0;
};

// A folder's config.json, with hf_quant_config.json where that counts.
struct Config {
  static Result<Config> read(const Path& folder);

  // For the checkpoint with those tensors, or without any for the one that the config announces.
  Result<Blueprint> plan(const Request& request, std::span<const Source> tensors) const;

  Model model;
  Declared declared;
};

}  // namespace kvlane::weights
