// Rotary position embeddings: default, linear, dynamic, llama3 and yarn.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "kvlane/result.h"

namespace kvlane::model {

class Rope {
 public:
  // `context` is max_position_embeddings, which a scaling may lengthen.
  static Result<Rope> parse(const nlohmann::json& config, std::int64_t head_size,
                            std::int64_t& context);

  // As many values as a head has: the cosines, then the sines.
  void angles_at(std::int64_t position, std::span<float> angles) const;
  static void rotate(std::span<const float> angles, float* head);
  // Tells settings apart, in too few digits for two hosts' math libraries to disagree.
  [[nodiscard]] std::string label() const;

 private:
  std::vector<float> frequencies_;
  float gain_ = 1;
};

}  // namespace kvlane::model
