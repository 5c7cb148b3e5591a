// The kernel that executes plans: any number of walks in one launch, with a chunk's checksum.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/elements.h"
#include "kernels/cuda/sum.h"

namespace kvlane::cuda {

inline constexpr std::uint32_t kMaxLevels = 10;  // A run, a tile's loops, and a block's tiles.
inline constexpr std::uint32_t kUnitsPerThread = 4;
inline constexpr std::uint32_t kSlabUnits = kThreads * kUnitsPerThread;  // A block's turn.

// A walk, as the digits of a unit's number. What is left after the last level counts blocks.
struct Side {
  struct Level {
    Divisor count;
    std::int64_t stride_bytes = 0;
  };

  // Turns the numbers of some units into their addresses.
  template <std::size_t kCount>
  KVLANE_BODY std::array<std::byte*, kCount> locate(std::array<std::uint32_t, kCount> units) const {
    std::array<std::int64_t, kCount> offsets{};
    KVLANE_UNROLL
    for (std::size_t i = 0; i < kCount; ++i) units[i] += first;
    for (std::uint32_t at = 0; at < depth; ++at) {
      const Level level = levels[at];
      KVLANE_UNROLL
      for (std::size_t i = 0; i < kCount; ++i) {
        offsets[i] += level.count.remainder(units[i]) * level.stride_bytes;
        units[i] = level.count.divide(units[i]);
      }
    }
    std::array<std::byte*, kCount> places{};
    KVLANE_UNROLL
    for (std::size_t i = 0; i < kCount; ++i)
      places[i] = base + (offsets[i] +
                          (blocks == nullptr ? units[i] : blocks[units[i]]) * block_stride_bytes);
    return places;
  }

  std::byte* base = nullptr;
  const std::int64_t* blocks = nullptr;  // Null: they follow each other.
  std::int64_t block_stride_bytes = 0;
  std::uint32_t first = 0;
  std::uint32_t depth = 0;
  std::array<Level, kMaxLevels> levels{};
};

// As ScalingPattern, but counted in units.
struct Recoding {
  struct Cycle {
    [[nodiscard]] constexpr std::uint32_t at(std::uint32_t unit) const {
      return count.remainder(step.divide(unit));
    }

    Divisor count;
    Divisor step;
  };

  const Scaling* scalings = nullptr;  // Null: bytes are copied.
  FloatFormat from{};
  FloatFormat to{};
  bool same_dtype = false;
  std::uint32_t first = 0;
  Cycle outer{};
  Cycle inner{};
};

// A unit is `width` bytes, or `width` elements if they are converted: a power of two up to 16.
struct Job {
  std::uint32_t units = 0;
  std::uint32_t width = 0;
  Side src{};
  Side dst{};
  Recoding recoding{};
};

struct Jobs {
  const Job* jobs;
  const std::uint32_t* first_slabs;  // Of each job, and then their total.
  std::uint32_t count;
  std::uint32_t slabs;
  Summing summing{};
  bool gathers = false;  // The chunk that is summed is the jobs' destination, and not their source.
};

// Conversion and the checksum take registers, and so would slow down a launch that only copies.
template <bool kConverts, bool kSums>
struct Move : Jobs {
  KVLANE_BODY void operator()(Thread thread) const {
    Adder adder(summing);
    for (std::uint32_t slab = thread.block; slab < slabs; slab += thread.blocks) {
      std::uint32_t low = 0;
      for (std::uint32_t high = count; high - low > 1;) {
        const std::uint32_t middle = (low + high) / 2;
        if (first_slabs[middle] <= slab) {
          low = middle;
        } else {
          high = middle;
        }
      }
      const std::uint32_t first = (slab - first_slabs[low]) * kSlabUnits + thread.index;
      if (first < jobs[low].units) run(jobs[low], first, adder);
    }
    if constexpr (kSums) adder.finish(thread);
  }

  KVLANE_BODY void run(const Job& job, std::uint32_t first, Adder& adder) const {
    if (kConverts && job.recoding.scalings != nullptr) {
      for (std::uint32_t unit = first; unit < first + kSlabUnits && unit < job.units;
           unit += kThreads)
        convert_unit(job, unit, adder);
      return;
    }
    if (job.width == 16) return copy_units<Vector>(job, first, adder);
    if (kSums || job.width == 8) return copy_units<std::uint64_t>(job, first, adder);
    if constexpr (!kSums) {
      if (job.width == 4) return copy_units<std::uint32_t>(job, first, adder);
      if (job.width == 2) return copy_units<std::uint16_t>(job, first, adder);
      copy_units<std::uint8_t>(job, first, adder);
    }
  }

  // All loads come before any store, so that they are in flight together.
  template <class Unit>
  KVLANE_BODY void copy_units(const Job& job, std::uint32_t first, Adder& adder) const {
    const std::uint32_t end = job.units;
    std::array<std::uint32_t, kUnitsPerThread> units{};
    std::array<Unit, kUnitsPerThread> values{};
    KVLANE_UNROLL
    for (std::uint32_t i = 0; i < kUnitsPerThread; ++i)
      units[i] = first + i * kThreads < end ? first + i * kThreads : first;
    const auto from = job.src.locate(units);
    KVLANE_UNROLL
    for (std::uint32_t i = 0; i < kUnitsPerThread; ++i) values[i] = load<Unit>(from[i]);
    const auto to = job.dst.locate(units);
    KVLANE_UNROLL
    for (std::uint32_t i = 0; i < kUnitsPerThread; ++i) {
      if (first + i * kThreads >= end) continue;
      store(values[i], to[i]);
      if constexpr (kSums) adder.add(values[i], gathers ? to[i] : from[i]);
    }
  }

  KVLANE_BODY void convert_unit(const Job& job, std::uint32_t unit, Adder& adder) const {
    const Recoding how = job.recoding;
    const Scaling scaling = how.scalings[how.outer.at(how.first + unit) * how.inner.count.value() +
                                         how.inner.at(how.first + unit)];
    const std::byte* from = job.src.locate<1>({unit})[0];
    Codes codes = read_codes(from, how.from.bits / 8, job.width);
    if (kSums && !gathers) adder.add(codes, how.from.bits / 8, job.width, from);
    if (!how.same_dtype || scaling.multiplier != scaling.divisor) {
      KVLANE_UNROLL
      for (std::uint32_t i = 0; i < kLanes; ++i)
        codes[i] = convert_code(codes[i], how.from, how.to, scaling);
    }
    std::byte* to = job.dst.locate<1>({unit})[0];
    write_codes(codes, how.to.bits / 8, job.width, to);
    if (kSums && gathers) adder.add(codes, how.to.bits / 8, job.width, to);
  }
};

}  // namespace kvlane::cuda
