// What config.json says of a model's shape.
#pragma once

#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "kvlane/result.h"
#include "kvlane/tensor.h"
#include "weights/plan/families.h"
#include "weights/read/source.h"

namespace kvlane::weights {

inline constexpr std::int64_t kMaxSide = std::int64_t{1} << 22;  // A matrix's rows or columns.
inline constexpr std::int64_t kMaxExperts = 4096;
inline constexpr std::string_view kTextTypeKey = "kvlane_text_model_type";

// A wrapper's config as that of its text model, but with the wrapper's model_type, and the text
// model's under kTextTypeKey. Any other config stays as it is.
Result<nlohmann::json> follow_text(const nlohmann::json& config);

struct Model {
  static Result<Model> parse(const nlohmann::json& config);

  // Gives the model a head of its own, although the config ties it to the embedding.
  void untie();
  // Takes its stacks of experts as [experts, out, in], although its family's are not.
  void untranspose();

  const Family* family = nullptr;
  std::string type;
  bool wrapped = false;
  Renames prefixes;  // Its family's and its wrapper's.
  Dims dims;
  std::vector<Dims> layers;
  // A wrapper's other tensors, such as a vision tower's. Only the files know them.
  std::vector<Form> tower;
  DType dtype = DType::bfloat16;
  bool was_tied = false;
  std::string config;  // As JSON, with its text followed, less what it says of quantization.
};

}  // namespace kvlane::weights
