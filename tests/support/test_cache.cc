#include "tests/support/test_cache.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string_view>
#include <utility>

#include "tests/support/results.h"

namespace kvlane::test {
namespace {

constexpr std::string_view kAxes = "lpbthd";
constexpr std::int64_t kGuardElements = 67;

std::uint64_t mix(std::uint64_t state, std::int64_t value) {
  state = (state + value + 1) * 0xD6E8FEB86659FD93;
  return state ^ state >> 32;
}

}  // namespace

void CacheShape::shuffle_layout(std::mt19937_64& random) {
  // Mostly as engines do it, with dim innermost.
  std::shuffle(order.begin(), order.end() - (random() % 4 == 0 ? 0 : 1), random);
  for (const char axis : kAxes) {
    if (random() % 12 == 0) reversed += axis;
    if (random() % 8 == 0) padded += axis;
  }
}

TestCache::TestCache(CacheShape shape) : shape_(std::move(shape)), origin_(kGuardElements) {
  const std::array counts{shape_.layers,     shape_.planes, shape_.blocks,
                          shape_.block_size, heads(),       shape_.head_size};
  std::int64_t stride = 1;
  for (std::size_t i = shape_.order.size(); i-- > 0;) {
    const char name = shape_.order[i];
    const std::size_t axis = kAxes.find(name);
    if (shape_.padded.find(name) != std::string::npos) stride += 3;
    strides_[axis] = stride;
    if (shape_.reversed.find(name) != std::string::npos) {
      strides_[axis] = -stride;
      origin_ += (counts[axis] - 1) * stride;
    }
    stride *= counts[axis];
  }
  memory_.resize((stride + 2 * kGuardElements) * element_bytes(shape_.dtype));
  poison();
}

std::int64_t TestCache::heads() const {
  return std::max<std::int64_t>(1, shape_.kv_heads / shape_.tp_size);
}

std::vector<Layer> TestCache::layers() {
  std::vector<Layer> layers(shape_.layers);
  for (std::int64_t layer = 0; layer < shape_.layers; ++layer) {
    for (std::int64_t plane = 0; plane < shape_.planes; ++plane) {
      const std::int64_t first = origin_ + layer * strides_[0] + plane * strides_[1];
      layers[layer].push_back(
          {.array = {.data = &memory_[first * element_bytes(shape_.dtype)],
                     .dtype = shape_.dtype,
                     .shape = {shape_.blocks, shape_.block_size, heads(), shape_.head_size},
                     .strides = {strides_.begin() + 2, strides_.end()}}});
    }
  }
  return layers;
}

CacheOptions TestCache::options() const {
  Group all{.layers = Blocks(shape_.layers), .window = shape_.window, .chunked = shape_.chunked};
  std::iota(all.layers.begin(), all.layers.end(), 0);
  return {.model = shape_.model,
          .kv_heads = shape_.kv_heads,
          .tp_rank = shape_.tp_rank,
          .tp_size = shape_.tp_size,
          .first_layer = shape_.first_layer,
          .total_layers = std::max(shape_.total_layers, shape_.first_layer + shape_.layers),
          .groups = {all},
          .cp_rank = shape_.cp.rank,
          .cp_size = shape_.cp.size,
          .cp_interleave = shape_.cp.interleave};
}

Cache TestCache::cache() { return must(Cache::create(layers(), options())); }

std::shared_ptr<const LocalCache> TestCache::local() {
  return std::make_shared<const LocalCache>(must(LocalCache::create(layers(), options())));
}

void TestCache::write(std::span<const std::int64_t> blocks, TokenRange tokens, std::uint64_t prompt,
                      const Change& change) {
  const std::int64_t bytes = element_bytes(shape_.dtype);
  const std::int64_t first_head = shape_.tp_rank * shape_.kv_heads / shape_.tp_size;
  for (std::int64_t i = 0; i < shape_.layers * shape_.planes; ++i) {
    const std::int64_t layer = i / shape_.planes;
    const std::int64_t plane = i % shape_.planes;
    for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
      const auto [rank, size, turn] = shape_.cp;
      if (token / turn % size != rank) continue;
      const std::int64_t local = token / (turn * size) * turn + token % turn;
      for (std::int64_t head = 0; head < heads(); ++head) {
        const std::uint64_t row =
            mix(mix(mix(mix(mix(0, static_cast<std::int64_t>(prompt)), shape_.first_layer + layer),
                        plane),
                    token),
                first_head + head);
        const std::int64_t at = origin_ + layer * strides_[0] + plane * strides_[1] +
                                blocks[local / shape_.block_size] * strides_[2] +
                                local % shape_.block_size * strides_[3] + head * strides_[4];
        for (std::int64_t dim = 0; dim < shape_.head_size; ++dim) {
          std::uint64_t value = mix(row, dim);
          if (change) value = change(value, shape_.first_layer + layer, plane, first_head + head);
          std::memcpy(&memory_[(at + dim * strides_[5]) * bytes], &value, bytes);
        }
      }
    }
  }
}

void TestCache::poison() { std::memset(memory_.data(), 0xA5, memory_.size()); }

testing::AssertionResult TestCache::holds_only(std::span<const std::int64_t> blocks,
                                               TokenRange tokens, std::uint64_t prompt) const {
  TestCache expected(shape_);
  expected.write(blocks, tokens, prompt);
  return equals(expected);
}

testing::AssertionResult TestCache::equals(const TestCache& other) const {
  if (memory_.size() == other.memory_.size() &&
      std::memcmp(memory_.data(), other.memory_.data(), memory_.size()) == 0)
    return testing::AssertionSuccess();
  const auto differs = std::ranges::mismatch(memory_, other.memory_).in1;
  return testing::AssertionFailure() << "byte " << differs - memory_.begin() << " differs";
}

TensorTuple planes_of(const std::vector<Layer>& layers) {
  TensorTuple planes;
  for (const Layer& layer : layers) {
    for (const Plane& plane : layer) planes.emplace_back(plane.array);
  }
  return planes;
}

Bytes random_bytes(std::size_t count, std::mt19937_64& random) {
  Bytes bytes(count);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

Blocks random_blocks(std::int64_t count, std::int64_t pool, std::mt19937_64& random) {
  Blocks blocks(pool);
  std::iota(blocks.begin(), blocks.end(), 0);
  // Sometimes in order, so that runs merge across blocks.
  if (random() % 4 != 0) std::shuffle(blocks.begin(), blocks.end(), random);
  blocks.resize(count);
  return blocks;
}

}  // namespace kvlane::test
