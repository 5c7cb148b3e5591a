// The SIMD inner loop, compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/checksum.h"
#include "kernels/copy.h"

namespace kvlane::cpu {

inline constexpr std::int64_t kLineBytes = 64;
inline constexpr std::int64_t kWordBytes = 8;
// On longer runs the hardware's own prefetcher gets up to speed.
inline constexpr std::int64_t kShortRunBytes = 65536;

// Positions [begin, end) of a copy, which are contiguous on both sides. Or else, with `row_bytes`,
// rows of whole lines, of which the first begins at a whole word of the copy. Those lie at equal
// distances, or with a table at such multiples of them.
struct Run {
  const std::byte* src;
  std::byte* dst;
  std::int64_t begin;
  std::int64_t end;
  std::int64_t row_bytes;
  std::int64_t src_stride;
  std::int64_t dst_stride;
  const std::int64_t* src_table;
  const std::int64_t* dst_table;
  bool short_source;  // The source is in runs so short that reading them is bound by latency.
};

// A checksum in the making. `chunk` is the copy's contiguous side, whichever that is.
struct RunningSum {
  const std::byte* chunk = nullptr;
  std::uint64_t seed = 0;
  std::int64_t summed_bytes = 0;  // Always whole words.
  Checksum value{};
};

// Copies consecutive runs. With `sum`, adds up what passes through its registers, but may leave
// some bytes at the end for finish_sum.
void copy_runs(std::span<const Run> runs, Stores stores, RunningSum* sum);

// Adds the rest of a chunk of `bytes` bytes.
Checksum finish_sum(RunningSum sum, std::int64_t bytes);

// Orders non-temporal stores before whatever tells another thread to read them.
void flush_non_temporal_stores();

}  // namespace kvlane::cpu
