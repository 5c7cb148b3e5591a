// Where tensors belong in a folder's model, for an engine that loads the model itself.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kvlane/result.h"

namespace kvlane::weights {
struct Blueprint;
}  // namespace kvlane::weights

namespace kvlane::feed {

struct Place {
  std::string tensor;       // As a shard names it.
  std::int64_t member = 0;  // The first of the module's that it holds.
  std::optional<std::int64_t> expert{};
  bool is_stack = false;
  std::vector<std::int64_t> rows{};  // Of a weight: those of each member that it holds.
};

class Places {
 public:
  static Result<Places> read(const std::string& folder);

  // Unset unless it is a module's weight, weight scale or vector.
  [[nodiscard]] std::optional<Place> find(const std::string& name) const;
  [[nodiscard]] bool is_unused(const std::string& name) const;

 private:
  std::shared_ptr<const weights::Blueprint> blueprint_;
};

}  // namespace kvlane::feed
