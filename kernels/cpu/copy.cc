// Turns two walks into batches of runs for the SIMD loop.
#include "kernels/copy.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/copy_runs.h"

namespace kvlane {
namespace {

// Prefetching doesn't reach into the next batch, so a batch is long; it still fits the L1 cache.
constexpr std::size_t kBatchRuns = 256;

void transfer(Cursor src, Cursor dst, std::int64_t bytes, Stores stores, cpu::RunningSum* sum) {
  std::array<cpu::Run, kBatchRuns> batch;
  std::size_t count = 0;
  const std::byte* src_end = nullptr;
  const std::byte* dst_end = nullptr;
  for (std::int64_t at = 0; at < bytes;) {
    const std::int64_t length = std::min({src.contiguous(), dst.contiguous(), bytes - at});
    if (count != 0 && src.data() == src_end && dst.data() == dst_end) {
      batch[count - 1].end += length;
    } else {
      if (count == batch.size()) {
        cpu::copy_runs(batch, stores, sum);
        count = 0;
      }
      batch[count++] = {src.data(), dst.data(), at, at + length};
    }
    src_end = src.data() + length;
    dst_end = dst.data() + length;
    src.advance(length);
    dst.advance(length);
    at += length;
  }
  cpu::copy_runs({batch.data(), count}, stores, sum);
  if (stores == Stores::streaming) cpu::flush_streaming_stores();
}

}  // namespace

void copy(std::span<const Walk> src, std::span<const Walk> dst, std::int64_t offset,
          std::int64_t bytes, Stores stores) {
  transfer({src, offset}, {dst, offset}, bytes, stores, nullptr);
}

Checksum gather(std::span<const Walk> src, std::int64_t offset, std::span<std::byte> chunk,
                std::uint64_t seed, Stores stores) {
  const Walk flat = Walk::flat(chunk);
  cpu::RunningSum sum{.chunk = chunk.data(), .seed = seed};
  transfer({src, offset}, {{&flat, 1}, 0}, std::ssize(chunk), stores, &sum);
  return cpu::finish_sum(sum, std::ssize(chunk));
}

Checksum scatter(std::span<const std::byte> chunk, std::span<const Walk> dst, std::int64_t offset,
                 std::uint64_t seed, Stores stores) {
  const Walk flat = Walk::flat(chunk);
  cpu::RunningSum sum{.chunk = chunk.data(), .seed = seed};
  transfer({{&flat, 1}, 0}, {dst, offset}, std::ssize(chunk), stores, &sum);
  return cpu::finish_sum(sum, std::ssize(chunk));
}

Checksum checksum(std::span<const std::byte> bytes, std::uint64_t seed) {
  return cpu::finish_sum({.chunk = bytes.data(), .seed = seed}, std::ssize(bytes));
}

}  // namespace kvlane
