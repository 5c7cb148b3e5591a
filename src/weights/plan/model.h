// What config.json says of a model's shape.
#pragma once

#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "kvlane/result.h"
#include "kvlane/tensor.h"
#include "weights/plan/families.h"

namespace kvlane::weights {

inline constexpr std::int64_t kMaxSide = std::int64_t{1} << 22;  // A matrix's rows or columns.
inline constexpr std::int64_t kMaxExperts = 4096;

struct Model {
  static Result<Model> parse(const nlohmann::json& config);

  // Gives the model a head of its own, although the config ties it to the embedding.
  void untie();

  const Family* family = nullptr;
  std::string type;
  Dims dims;
  DType dtype = DType::bfloat16;
  bool was_tied = false;
  std::vector<bool> sparse;   // For each layer: whether it has experts,
  std::vector<bool> indexed;  // and whether an indexer.
  std::string config;         // As JSON, less what it says of quantization.
};

}  // namespace kvlane::weights
