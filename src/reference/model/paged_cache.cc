#include "reference/model/paged_cache.h"

#include <algorithm>

#include "core/error.h"
#include "kernels/convert.h"
#include "kernels/product.h"

namespace kvlane::model {

Result<PagedCache> PagedCache::allocate(const CacheShape& shape) {
  KVLANE_ASSIGN(
      HostBuffer memory,
      within("the KV cache",
             HostBuffer::allocate(shape.layers * 2 * shape.blocks * shape.block_size * shape.heads *
                                  shape.head_size * element_bytes(shape.dtype))));
  return PagedCache(shape, std::move(memory));
}

std::byte* PagedCache::at(std::int64_t layer, std::int64_t plane, std::int64_t block,
                          std::int64_t token, std::int64_t head) const {
  const std::int64_t row =
      ((layer * 2 + plane) * shape_.blocks + block) * shape_.block_size + token;
  return &memory_.bytes()[(row * shape_.heads + head) * shape_.head_size *
                          element_bytes(shape_.dtype)];
}

float PagedCache::scale(std::int64_t layer, std::int64_t plane, std::int64_t head) const {
  if (scales_.empty()) return 1;
  const std::vector<float>& values = scales_[layer][plane].values;
  return values[values.size() == 1 ? 0 : head];
}

std::vector<Layer> PagedCache::layers() const {
  std::vector<Layer> layers(shape_.layers);
  for (std::int64_t i = 0; i < 2 * shape_.layers; ++i) {
    layers[i / 2].push_back(
        {{.data = at(i / 2, i % 2, 0, 0, 0),
          .dtype = shape_.dtype,
          .shape = {shape_.blocks, shape_.block_size, shape_.heads, shape_.head_size}}});
  }
  return layers;
}

void PagedCache::store(std::int64_t layer, std::int64_t plane, Blocks blocks, std::int64_t token,
                       const float* values) {
  for (std::int64_t head = 0; head < shape_.heads; ++head) {
    convert(values + head * shape_.head_size, DType::float32,
            at(layer, plane, blocks[token / shape_.block_size], token % shape_.block_size, head),
            shape_.dtype, shape_.head_size, {.divisor = scale(layer, plane, head)});
  }
}

void PagedCache::load(std::int64_t layer, std::int64_t plane, Blocks blocks, std::int64_t head,
                      std::int64_t first, std::int64_t end, float* values) const {
  const float factor = scale(layer, plane, head);
  for (std::int64_t token = first; token < end;) {
    const std::int64_t within = token % shape_.block_size;
    const std::int64_t count = std::min(shape_.block_size - within, end - token);
    const Matrix block{.data = at(layer, plane, blocks[token / shape_.block_size], within, head),
                       .dtype = shape_.dtype,
                       .rows = count,
                       .columns = shape_.head_size,
                       .stride = shape_.heads * shape_.head_size,
                       .scales = &factor};
    widen_rows(block, 0, count, values + (token - first) * shape_.head_size);
    token += count;
  }
}

}  // namespace kvlane::model
