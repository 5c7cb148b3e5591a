// What a checkpoint's tensor is, by its name.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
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
  bool transposed = false;    // A stack whose last two axes are swapped.
  bool stands_in = false;     // A tied output head, whose module is the embedding.
  std::string_view reason{};  // For which it is skipped.
};

// The name without what a trainer's wrappers add to it.
std::string without_wrappers(std::string name);
// That, with the tables' prefix.
std::string plain_name(const Model& model, std::string name);

// The tower that a plain name lies in, such as "model.visual". Empty if it is the text model's.
std::string_view tower_of(const Model& model, std::string_view name);
// Those of the tensors that lie in towers.
std::vector<Form> list_tower(const Model& model, std::span<const Source> tensors);

// The number that follows `marker` in `name`, where it leaves a "#".
std::optional<std::int64_t> take_number(std::string& name, std::string_view marker);

class Names {
 public:
  Names(const Model& model, const std::vector<Module>& modules);

  Result<Route> find(const Source& source) const;

 private:
  // The rows and columns of a stack's matrices.
  struct Entry {
    Route route;
    std::int64_t rows = 0;
    std::int64_t columns = 0;
  };

  [[nodiscard]] std::string canonical(std::string name) const;
  [[nodiscard]] std::optional<Entry> look_up(std::string name) const;
  [[nodiscard]] std::optional<std::string_view> reason_to_skip(std::string name) const;
  [[nodiscard]] std::string advise(const std::string& name) const;
  void add_module(const Module& module, std::int64_t index);
  void add_matrix(const std::string& name, const Module& module, const Route& route);
  void add_layer(const Dims& layer);

  Model model_;
  std::unordered_map<std::string, Entry> entries_;
};

}  // namespace kvlane::weights
