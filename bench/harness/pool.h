// A paged cache with synthetic contents, against which every byte of a copy can be checked.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "bench/harness/geometry.h"
#include "kvlane/blocks.h"
#include "kvlane/cache.h"

namespace kvlane::harness {

// One request, in a pool of twice its size.
struct Workload {
  [[nodiscard]] std::int64_t bytes() const { return tokens * geometry.token_bytes(); }
  [[nodiscard]] std::int64_t run_bytes() const { return block_size * geometry.row_bytes(); }
  [[nodiscard]] std::int64_t blocks() const { return (tokens + block_size - 1) / block_size; }
  [[nodiscard]] std::int64_t pool_blocks() const { return 2 * blocks(); }
  [[nodiscard]] std::int64_t pool_bytes() const {
    return pool_blocks() * block_size * geometry.token_bytes();
  }
  // Whether the pools of both processes fit this machine.
  Result<> check_fits() const;
  // The request's blocks, at random places.
  [[nodiscard]] std::vector<std::int64_t> block_table(std::uint64_t seed) const;

  Geometry geometry{};
  std::int64_t block_size = 16;
  std::int64_t tokens = 0;
};

// How a pool differs from the plainest.
struct Form {
  std::int64_t tp_rank = 0;
  std::int64_t tp_size = 1;
  bool fp8 = false;  // It holds a bfloat16 source as e4m3fn, with a scale.
  bool mappable = false;

  friend auto operator<=>(const Form&, const Form&) = default;
};

class Pool {
 public:
  // `workload` is the source's.
  static Result<Pool> allocate(const Workload& workload, const Form& form = {});

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }
  [[nodiscard]] TensorTuple arrays() const;
  [[nodiscard]] Result<Cache> cache() const;

  // As a source: gives each block of each plane bytes of its own, the same in every process.
  void fill();
  // As a target, before a copy.
  void poison();
  void poison_block(std::int64_t index);
  // As a target, after one: the request's tokens hold the source's bytes, and all else is poison.
  Result<> verify(std::span<const std::int64_t> src_blocks,
                  std::span<const std::int64_t> dst_blocks) const;
  // The same for one block, with at most that many tokens.
  Result<> verify_block(std::int64_t src_block, std::int64_t dst_block, std::int64_t tokens) const;

 private:
  Pool(Workload workload, const Form& form) : workload_(std::move(workload)), form_(form) {}

  [[nodiscard]] std::int64_t planes() const;
  [[nodiscard]] std::span<std::byte> block(std::int64_t plane, std::int64_t index) const;
  [[nodiscard]] TensorView array(std::int64_t plane) const;
  // What the first tokens of a source's block become here. `source` is scratch.
  void expect(std::int64_t plane, std::int64_t block, std::span<std::byte> out,
              std::vector<std::byte>& source) const;

  Workload workload_;  // As this pool holds it.
  Form form_;
  std::shared_ptr<const void> owner_;
  std::span<std::byte> bytes_;
};

}  // namespace kvlane::harness
