// One rank's KV cache: [layer, K or V, block, token, head, dim], in any floating-point dtype.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kvlane/cache.h"
#include "memory/host_buffer.h"

namespace kvlane::model {

using Blocks = std::span<const std::int64_t>;

struct CacheShape {
  std::int64_t layers;
  std::int64_t blocks;
  std::int64_t block_size;
  std::int64_t heads;  // On this rank.
  std::int64_t head_size;
  DType dtype;
};

class PagedCache {
 public:
  // Its pages are taken as they are first used.
  static Result<PagedCache> allocate(const CacheShape& shape);

  [[nodiscard]] const CacheShape& shape() const { return shape_; }
  [[nodiscard]] std::vector<Layer> layers() const;
  [[nodiscard]] const Scales& scales() const { return scales_; }
  void set_scales(Scales scales) { scales_ = std::move(scales); }

  // One token's heads.
  void store(std::int64_t layer, std::int64_t plane, Blocks blocks, std::int64_t token,
             const float* values);
  // One head's tokens [first, end), as real values.
  void load(std::int64_t layer, std::int64_t plane, Blocks blocks, std::int64_t head,
            std::int64_t first, std::int64_t end, float* values) const;

 private:
  PagedCache(const CacheShape& shape, HostBuffer memory)
      : shape_(shape), memory_(std::move(memory)) {}

  [[nodiscard]] std::byte* at(std::int64_t layer, std::int64_t plane, std::int64_t block,
                              std::int64_t token, std::int64_t head) const;
  [[nodiscard]] float scale(std::int64_t layer, std::int64_t plane, std::int64_t head) const;

  CacheShape shape_;
  HostBuffer memory_;
  Scales scales_;
};

}  // namespace kvlane::model
