#include "kernels/cuda/moves.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/numbers.h"

namespace kvlane::cuda {
namespace {

static_assert(kMaxLevels == kMaxRank + 2);

constexpr std::int64_t kMaxJobUnits = std::int64_t{1} << 30;

bool is_dense(const Walk& walk) { return walk.tiles == 1 && walk.tile.depth == 0; }

// Its lowest bit is the most that all of the walk's runs are aligned to.
std::int64_t alignment_bits(const Walk& walk) {
  std::int64_t bits = reinterpret_cast<std::intptr_t>(walk.base) | walk.block_stride_bytes;
  if (walk.tiles_per_block > 1) bits |= walk.tile_stride_bytes;
  if (!is_dense(walk)) bits |= walk.tile.run_bytes;
  for (std::size_t i = 0; i < walk.tile.depth; ++i) bits |= walk.tile.loops[i].stride_bytes;
  return bits;
}

std::int64_t widest_unit(std::int64_t bits) { return (bits | kLanes) & -(bits | kLanes); }

// Moves on to the walk that `offset` is in.
void seek(std::span<const Walk>& walks, std::int64_t& offset) {
  for (; offset >= walks.front().bytes(); walks = walks.subspan(1)) offset -= walks.front().bytes();
}

}  // namespace

void Moves::need(const void* array, std::size_t bytes) {
  arrays_[array] = std::max(arrays_[array], bytes);
}

Side Moves::side_of(const Walk& walk, std::int64_t offset, std::int64_t units,
                    std::int64_t unit_bytes) {
  if (is_dense(walk))
    return {.base = Cursor({&walk, 1}, offset).data(), .block_stride_bytes = unit_bytes};
  const std::int64_t block_bytes = walk.tiles_per_block * walk.tile.bytes;
  KVLANE_ASSERT(block_bytes <= kMaxBlockBytes);
  const std::int64_t start = walk.first_tile * walk.tile.bytes + offset;
  const std::int64_t first_block = start / block_bytes;
  const std::int64_t end_block = divide_up(start + units * unit_bytes, block_bytes);
  Side side{.base = walk.base,
            .blocks = walk.blocks + first_block,
            .block_stride_bytes = walk.block_stride_bytes,
            .first = static_cast<std::uint32_t>(start % block_bytes / unit_bytes)};
  const auto add_level = [&](Axis axis) {
    if (axis.count > 1) side.levels[side.depth++] = {Divisor(axis.count), axis.stride_bytes};
  };
  add_level({walk.tile.run_bytes / unit_bytes, unit_bytes});
  std::for_each_n(walk.tile.loops.begin(), walk.tile.depth, add_level);
  add_level({walk.tiles_per_block, walk.tile_stride_bytes});
  need(side.blocks, (end_block - first_block) * sizeof(std::int64_t));
  return side;
}

void Moves::add(const Job& job) {
  jobs_.push_back(job);
  first_slabs_.push_back(slabs() + static_cast<std::uint32_t>(divide_up(job.units, kSlabUnits)));
}

void Moves::copy(std::span<const Walk> src, std::int64_t src_offset, std::span<const Walk> dst,
                 std::int64_t dst_offset, std::int64_t bytes) {
  while (bytes > 0) {
    seek(src, src_offset);
    seek(dst, dst_offset);
    const std::int64_t length =
        std::min({bytes, src[0].bytes() - src_offset, dst[0].bytes() - dst_offset, kMaxJobUnits});
    const std::int64_t width = widest_unit(alignment_bits(src[0]) | alignment_bits(dst[0]) |
                                           src_offset | dst_offset | length);
    add({.units = static_cast<std::uint32_t>(length / width),
         .width = static_cast<std::uint32_t>(width),
         .src = side_of(src[0], src_offset, length / width, width),
         .dst = side_of(dst[0], dst_offset, length / width, width)});
    src_offset += length;
    dst_offset += length;
    bytes -= length;
  }
}

void Moves::copy_dense(Direction direction, std::span<const Walk> walks, std::int64_t offset,
                       std::span<std::byte> dense) {
  const Walk flat = Walk::flat(dense);
  if (direction == Direction::gather) return copy(walks, offset, {&flat, 1}, 0, flat.bytes());
  copy({&flat, 1}, 0, walks, offset, flat.bytes());
}

void Moves::recode(const Elements& src, const Elements& dst, std::int64_t count,
                   const ScalingPattern& pattern) {
  KVLANE_ASSERT(count <= kMaxJobUnits);
  // A unit lies within one run on either side, and has one scaling.
  std::int64_t bits = count;
  for (const auto& [walk, first, dtype] : {src, dst})
    bits |= first | walk.tile.run_bytes / element_bytes(dtype);
  for (const auto& cycle : {pattern.outer, pattern.inner}) bits |= cycle.count > 1 ? cycle.step : 0;
  const std::int64_t width = widest_unit(bits);
  const auto in_units = [&](const ScalingPattern::Cycle& cycle) {
    return Recoding::Cycle{Divisor(cycle.count), Divisor(cycle.count > 1 ? cycle.step / width : 1)};
  };
  const auto side = [&](const Elements& of) {
    const std::int64_t bytes = element_bytes(of.dtype);
    return side_of(of.walk, of.first * bytes, count / width, width * bytes);
  };
  const Elements& tiled = src.first != 0 ? src : dst;
  const std::int64_t in_tile = tiled.first % (tiled.walk.tile.bytes / element_bytes(tiled.dtype));
  need(pattern.scalings.data(), pattern.scalings.size_bytes());
  converts_ = true;
  add({.units = static_cast<std::uint32_t>(count / width),
       .width = static_cast<std::uint32_t>(width),
       .src = side(src),
       .dst = side(dst),
       .recoding = {pattern.scalings.data(), *float_format(src.dtype), *float_format(dst.dtype),
                    src.dtype == dst.dtype, static_cast<std::uint32_t>(in_tile / width),
                    in_units(pattern.outer), in_units(pattern.inner)}});
}

bool Moves::can_sum(Direction direction, const std::byte* chunk) const {
  return std::ranges::all_of(jobs_, [&](const Job& job) {
    const Side& dense = direction == Direction::gather ? job.dst : job.src;
    return ((dense.base - chunk) | dense.block_stride_bytes) % 8 == 0;
  });
}

// The jobs, then the arrays that they point to, then first_slabs_.
std::size_t Moves::table_bytes() const {
  std::size_t bytes = std::span(jobs_).size_bytes() + std::span(first_slabs_).size_bytes();
  for (const auto& array : arrays_) bytes += array.second;
  return bytes;
}

Jobs Moves::write_jobs(std::byte* host, const std::byte* device) const {
  std::size_t at = std::span(jobs_).size_bytes();
  const auto append = [&](const void* array, std::size_t bytes) {
    std::memcpy(host + at, array, bytes);
    return device + std::exchange(at, at + bytes);
  };
  std::map<const void*, const std::byte*> copies{{nullptr, nullptr}};
  for (const auto& [array, bytes] : arrays_) copies[array] = append(array, bytes);
  const auto redirect = [&]<class T>(const T*& array) {
    array = reinterpret_cast<const T*>(copies[array]);
  };

  for (std::size_t i = 0; i < jobs_.size(); ++i) {
    Job job = jobs_[i];
    redirect(job.src.blocks);
    redirect(job.dst.blocks);
    redirect(job.recoding.scalings);
    std::memcpy(host + i * sizeof job, &job, sizeof job);
  }
  return {reinterpret_cast<const Job*>(device),
          reinterpret_cast<const std::uint32_t*>(
              append(first_slabs_.data(), std::span(first_slabs_).size_bytes())),
          static_cast<std::uint32_t>(jobs_.size()), slabs()};
}

Kernel Moves::write_table(std::byte* host, const std::byte* device) const {
  const Jobs jobs = write_jobs(host, device);
  return converts_ ? Kernel(Move<true, false>{jobs}) : Kernel(Move<false, false>{jobs});
}

Kernel Moves::write_table(std::byte* host, const std::byte* device, Direction direction,
                          const Summing& summing) const {
  Jobs jobs = write_jobs(host, device);
  jobs.summing = summing;
  jobs.gathers = direction == Direction::gather;
  return converts_ ? Kernel(Move<true, true>{jobs}) : Kernel(Move<false, true>{jobs});
}

}  // namespace kvlane::cuda
