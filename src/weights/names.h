// What a checkpoint's tensor is, by its name.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "kvlane/result.h"
#include "weights/modules.h"

namespace kvlane::weights {

enum class Slot : std::uint8_t { weight, scale, input_scale, vector, kv_scale, skipped };

struct Route {
  Slot slot = Slot::skipped;
  std::int64_t module = 0;  // For a KV scale, the layer.
  Range parts{0, 1};        // For a KV scale, of q, k and v.
  Range experts{0, 1};
  bool stacked = false;    // Its first axis counts experts.
  bool stands_in = false;  // A tied output head, which counts only if the embedding is absent.
};

class Names {
 public:
  Names(const Model& model, const std::vector<Module>& modules);

  Result<Route> find(const Source& source) const;

 private:
  void add_module(const std::string& name, Route route, bool has_bias);

  std::unordered_map<std::string, Route> routes_;
  std::int64_t experts_;
  Range skipped_layers_;
};

}  // namespace kvlane::weights
