// The shape of a model's KV cache, as in configs/models.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "kvlane/result.h"
#include "kvlane/tensor.h"

namespace kvlane::harness {

struct Geometry {
  // A built-in model's name, what `kvlane serve` takes as a model, or a TOML file's path.
  static Result<Geometry> load(const std::string& name_or_path);
  static Result<Geometry> parse(std::string_view toml, const std::string& name);
  static std::string builtin_names();

  // One token of one plane, and of the whole cache.
  [[nodiscard]] std::int64_t row_bytes() const {
    return kv_heads * head_size * element_bytes(dtype);
  }
  [[nodiscard]] std::int64_t token_bytes() const { return layers * planes * row_bytes(); }

  std::string name{};
  std::int64_t layers = 0;
  std::int64_t planes = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_size = 0;
  DType dtype = DType::bfloat16;
};

}  // namespace kvlane::harness
