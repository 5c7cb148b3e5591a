#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kvlane/result.h"
#include "kvlane/tensor.h"

namespace kvlane {

// One of a layer's arrays, such as K or V.
struct Plane {
  TensorView array{};  // [block, token, head, dim], with any strides.
  // What the array holds, if it is stored as another type, as FP8 often is as uint8.
  std::optional<DType> dtype{};
  // Names a format inside each head that kvlane can't read. It must be equal on both sides.
  std::string packing{};
};

using Layer = std::vector<Plane>;

struct CacheOptions {
  std::string model{};  // Any label. It must be equal on both sides.
  // The whole model's KV heads, split evenly over the ranks, or repeated where ranks outnumber
  // them. Unset: every rank holds all heads.
  std::optional<std::int64_t> kv_heads{};
  std::int64_t tp_rank = 0;
  std::int64_t tp_size = 1;
  std::int64_t first_layer = 0;                // Of this pipeline stage.
  std::optional<std::int64_t> total_layers{};  // Unset: this stage is the last.
  // scales[layer][plane], where real = stored * scale. Empty: all are 1.
  std::vector<std::vector<float>> scales{};
};

struct LocalCache;

// One rank's paged KV cache, described once. It doesn't own the arrays, which must outlive every
// agent that uses it. Copies are cheap.
class Cache {
 public:
  static Result<Cache> create(const std::vector<Layer>& layers, const CacheOptions& options = {});

  [[nodiscard]] std::int64_t num_blocks() const;
  [[nodiscard]] std::int64_t block_size() const;  // In tokens.

 private:
  friend class Agent;
  explicit Cache(std::shared_ptr<const LocalCache> local) : local_(std::move(local)) {}

  std::shared_ptr<const LocalCache> local_;
};

}  // namespace kvlane
