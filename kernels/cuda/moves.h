// Turns walks into the table that one launch executes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "kernels/cuda/kernel.h"
#include "kernels/recode.h"

namespace kvlane::cuda {

// Of one block of a walk, so that a unit's number fits 31 bits.
inline constexpr std::int64_t kMaxBlockBytes = std::int64_t{1} << 30;

// The walks' block tables and the scalings must last until the table is written.
class Moves {
 public:
  // Copies `bytes` bytes, from each side's own offset on.
  void copy(std::span<const Walk> src, std::int64_t src_offset, std::span<const Walk> dst,
            std::int64_t dst_offset, std::int64_t bytes);
  // Gathers into `dense`, or scatters it, from the walks' byte `offset` on.
  void copy_dense(Direction direction, std::span<const Walk> walks, std::int64_t offset,
                  std::span<std::byte> dense);
  // As kvlane::recode.
  void recode(Direction direction, const Walk& walk, std::int64_t first, std::int64_t count,
              std::byte* dense, DType from, DType to, const ScalingPattern& pattern);

  [[nodiscard]] std::uint32_t slabs() const { return first_slabs_.back(); }
  [[nodiscard]] std::size_t table_bytes() const;
  // Writes the table to `host`, for a launch that finds a copy of it at `device`.
  Kernel write_table(std::byte* host, const std::byte* device) const;

 private:
  Side side_of(const Walk& walk, std::int64_t offset, std::int64_t units, std::int64_t unit_bytes);
  void need(const void* array, std::size_t bytes);
  void add(const Job& job);

  std::vector<Job> jobs_;
  std::vector<std::uint32_t> first_slabs_{0};
  std::map<const void*, std::size_t>
      arrays_;  // In host memory, that jobs point to; with their bytes.
};

}  // namespace kvlane::cuda
