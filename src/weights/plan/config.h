// From a folder's config, and what its files add to that, to a shard's blueprint.
#pragma once

#include <optional>
#include <span>

#include "weights/plan/blueprint.h"
#include "weights/plan/dialects.h"
#include "weights/read/checkpoint.h"

namespace kvlane::weights {

// A folder's config.json, with hf_quant_config.json where that counts.
class Config {
 public:
  static Result<Config> read(const FilePath& folder);

  [[nodiscard]] const Declared& declared() const { return declared_; }
  // For a load of those tensors.
  Result<Blueprint> plan(const Request& request, std::span<const Source> tensors) const;
  // For a shard that updates will fill. It needs no weights, but takes the folder's if it has any.
  Result<Blueprint> plan_empty(const Request& request) const;

 private:
  Result<Model> model_of(std::span<const Source> tensors) const;

  FilePath folder_;
  Model model_;                   // As transformers reads it.
  std::optional<Model> literal_;  // Without transformers' defaults, if it takes any.
  Declared declared_;
};

// Fails if the config beside an update's tensors gives them another meaning than the shard would.
// Where that config ties a head that the shard stores apart, it adds the tensor for the head.
Result<> reconcile(const Blueprint& blueprint, Checkpoint& checkpoint);

}  // namespace kvlane::weights
