// What a checkpoint's tensor is, by its name.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "kvlane/result.h"
#include "weights/plan/modules.h"

namespace kvlane::weights {

enum class Slot : std::uint8_t {
  weight,
  scale,
  input_scale,
  vector,
  kv_scale,
  zero_point,
  skipped
};

struct Route {
  [[nodiscard]] bool is_for_module() const { return slot < Slot::kv_scale; }

  Slot slot = Slot::skipped;
  std::int64_t module = 0;  // For a KV scale, the layer.
  Range members{0, 1};      // For a KV scale, of q, k and v.
  Range experts{0, 1};
  bool stacked = false;       // Its first axis counts experts.
  bool stands_in = false;     // A tied output head, whose module is the embedding.
  std::string_view reason{};  // For which it is skipped.
};

// The name without what a trainer's wrappers add to it, and with the "model." that a base model's
// tensors lack.
std::string plain_name(std::string name);

// The number that follows `marker` in `name`, where it leaves a "#".
std::optional<std::int64_t> take_number(std::string& name, std::string_view marker);

class Names {
 public:
  Names(const Model& model, const std::vector<Module>& modules);

  Result<Route> find(const Source& source) const;

 private:
  [[nodiscard]] std::optional<Route> look_up(std::string name) const;
  [[nodiscard]] std::string advise(const std::string& name) const;
  void add_module(const std::string& name, Route route, bool has_bias);

  std::unordered_map<std::string, Route> routes_;
  std::int64_t experts_;
  Range skipped_layers_;
};

}  // namespace kvlane::weights
