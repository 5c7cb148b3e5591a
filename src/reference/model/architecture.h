// What the decoder needs of a model's config, beyond what its shard tells.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "kvlane/result.h"
#include "kvlane/tensor.h"
#include "reference/model/rope.h"

namespace kvlane::model {

struct Architecture {
  // Refuses by name what the decoder can't run.
  static Result<Architecture> parse(const nlohmann::json& config);

  // Equal for models that compute the same KV from the same weights.
  [[nodiscard]] std::string label() const;

  std::string family;
  std::optional<DType> dtype;  // Unset: that of its weights.
  std::int64_t layers = 0;
  std::int64_t hidden = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_size = 0;
  std::int64_t vocabulary = 0;
  std::int64_t context = 0;
  float norm_epsilon = 0;
  Rope rope;
  std::vector<std::int64_t>
      windows;  // For each layer: how many tokens a query sees, its own included.
  std::vector<std::int64_t> end_tokens;
};

}  // namespace kvlane::model
