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

// A walk's elements, from number `first` on.
struct Elements {
  const Walk& walk;
  std::int64_t first;
  DType dtype;
};

// The walks' block tables and the scalings must last until the table is written.
class Moves {
 public:
  // Copies `bytes` bytes, from each side's own offset on.
  void copy(std::span<const Walk> src, std::int64_t src_offset, std::span<const Walk> dst,
            std::int64_t dst_offset, std::int64_t bytes);
  // Gathers into `dense`, or scatters it, from the walks' byte `offset` on.
  void copy_dense(Direction direction, std::span<const Walk> walks, std::int64_t offset,
                  std::span<std::byte> dense);
  // Converts `count` elements. Either both walks have the same tiles and the same `first`, or one
  // is flat and has a `first` of 0. The pattern repeats with the tiles.
  void recode(const Elements& src, const Elements& dst, std::int64_t count,
              const ScalingPattern& pattern);

  [[nodiscard]] std::uint32_t slabs() const { return first_slabs_.back(); }
  [[nodiscard]] std::size_t table_bytes() const;
  // Writes the table to `host`, for a launch that finds a copy of it at `device`.
  Kernel write_table(std::byte* host, const std::byte* device) const;

  // Whether a launch that gathers into `chunk`, or scatters it, can take the checksum on its way.
  [[nodiscard]] bool can_sum(Direction direction, const std::byte* chunk) const;
  // If so: write_table for such a launch.
  Kernel write_table(std::byte* host, const std::byte* device, Direction direction,
                     const Summing& summing) const;

 private:
  Side side_of(const Walk& walk, std::int64_t offset, std::int64_t units, std::int64_t unit_bytes);
  void need(const void* array, std::size_t bytes);
  void add(const Job& job);
  Jobs write_jobs(std::byte* host, const std::byte* device) const;

  std::vector<Job> jobs_;
  bool converts_ = false;
  std::vector<std::uint32_t> first_slabs_{0};
  std::map<const void*, std::size_t>
      arrays_;  // In host memory, that jobs point to; with their bytes.
};

}  // namespace kvlane::cuda
