// Cuts a walk into batches of runs with one scaling each, for the SIMD loop.
#include "kernels/recode.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/cpu/convert_runs.h"

namespace kvlane {

void recode(Direction direction, const Walk& walk, std::int64_t first, std::int64_t count,
            std::byte* dense, DType from, DType to, const ScalingPattern& pattern) {
  const bool gathers = direction == Direction::gather;
  const std::int64_t walk_bytes = element_bytes(gathers ? from : to);
  const std::int64_t dense_bytes = element_bytes(gathers ? to : from);
  const std::int64_t end = first + count;
  // The longer step is a multiple of the shorter.
  std::int64_t segment = end;
  for (const auto& cycle : {pattern.outer, pattern.inner}) {
    if (cycle.count > 1) segment = std::min(segment, cycle.step);
  }

  std::array<cpu::ConvertRun, 256> batch;
  std::size_t size = 0;
  Cursor cursor({&walk, 1}, first * walk_bytes);
  for (std::int64_t at = first; at < end;) {
    const Scaling scaling =
        pattern.scalings[pattern.outer.at(at) * pattern.inner.count + pattern.inner.at(at)];
    for (const std::int64_t stop = std::min(end, (at / segment + 1) * segment); at < stop;) {
      const std::int64_t length =
          std::min({cursor.contiguous() / walk_bytes, stop - at, cpu::kConvertAhead});
      const cpu::ConvertRun run{gathers ? cursor.data() : dense, gathers ? dense : cursor.data(),
                                length, scaling};
      if (from == to && scaling.multiplier == scaling.divisor) {
        std::memcpy(run.dst, run.src, length * walk_bytes);
      } else {
        batch[size++] = run;
      }
      if (size == batch.size()) cpu::convert_runs({batch.data(), std::exchange(size, 0)}, from, to);
      cursor.advance(length * walk_bytes);
      dense += length * dense_bytes;
      at += length;
    }
  }
  if (size != 0) cpu::convert_runs({batch.data(), size}, from, to);
}

}  // namespace kvlane
