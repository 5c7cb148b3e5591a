// A cache of any layout, and the element-by-element oracle for what it should hold.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "cache/local_cache.h"
#include "cache/selection.h"
#include "kvlane/blocks.h"
#include "kvlane/cache.h"

namespace kvlane::test {

using Blocks = std::vector<std::int64_t>;
using Bytes = std::vector<std::byte>;

struct CacheShape {
  std::int64_t layers = 2;
  std::int64_t planes = 2;
  std::int64_t blocks = 8;
  std::int64_t block_size = 4;
  std::int64_t kv_heads = 2;
  std::int64_t head_size = 8;
  DType dtype = DType::bfloat16;
  // Outermost first: layer, plane, block, token, head, dim.
  std::string order = "lpbthd";
  std::string reversed{};  // Axes with a negative stride.
  std::string padded{};    // Axes with a gap after each step.
  std::int64_t tp_rank = 0;
  std::int64_t tp_size = 1;
  std::int64_t first_layer = 0;
  std::int64_t total_layers = 0;  // 0: this stage is the last.
  std::string model = "test";
  std::int64_t window = kMaxTokens;
  bool chunked = false;
  Share cp{};

  void shuffle_layout(std::mt19937_64& random);
};

// Starts out poisoned, with guard bytes around it.
class TestCache {
 public:
  explicit TestCache(CacheShape shape);

  [[nodiscard]] const CacheShape& shape() const { return shape_; }
  [[nodiscard]] std::span<std::byte> memory() { return memory_; }
  [[nodiscard]] std::vector<Layer> layers();
  [[nodiscard]] CacheOptions options() const;
  [[nodiscard]] Cache cache();
  [[nodiscard]] std::shared_ptr<const LocalCache> local();

  // Writes the values that the prompt `prompt` has, on whichever rank.
  // Each passes through `change`, with its layer, plane and head in the whole model.
  using Change =
      std::function<std::uint64_t(std::uint64_t, std::int64_t, std::int64_t, std::int64_t)>;
  void write(std::span<const std::int64_t> blocks, TokenRange tokens, std::uint64_t prompt,
             const Change& change = {});
  void poison();

  // Whether it holds these values, and poison in every other byte.
  [[nodiscard]] testing::AssertionResult holds_only(std::span<const std::int64_t> blocks,
                                                    TokenRange tokens, std::uint64_t prompt) const;
  [[nodiscard]] testing::AssertionResult equals(const TestCache& other) const;
  [[nodiscard]] testing::AssertionResult untouched() const { return holds_only({}, {}, 0); }

 private:
  [[nodiscard]] std::int64_t heads() const;

  CacheShape shape_;
  std::array<std::int64_t, 6> strides_{};  // In elements, in the order of "lpbthd".
  std::int64_t origin_ = 0;
  std::vector<std::byte> memory_;
};

// Every plane of every layer, for a block copy.
TensorTuple planes_of(const std::vector<Layer>& layers);

Bytes random_bytes(std::size_t count, std::mt19937_64& random);

// `count` different blocks of a pool.
Blocks random_blocks(std::int64_t count, std::int64_t pool, std::mt19937_64& random);

inline std::int64_t between(std::int64_t least, std::int64_t most, std::mt19937_64& random) {
  return least + static_cast<std::int64_t>(random() % (most - least + 1));
}

}  // namespace kvlane::test
