// Turns two walks into batches of runs for the SIMD loop.
#include "kernels/copy.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/cpu/copy_runs.h"

namespace kvlane {
namespace {

// Prefetching doesn't reach into the next batch, so a batch is long; it still fits the L1 cache.
constexpr std::size_t kBatchRuns = 256;

// Short runs are taken together as rows. Those at equal distances go up to this many bytes, which
// is also how far they prefetch.
constexpr std::int64_t kRowsBytes = 4096;

// The rows of `length` that come next on both sides, or else a run of no bytes.
cpu::Run find_rows(const Cursor& src, const Cursor& dst, std::int64_t at, std::int64_t length,
                   std::int64_t left) {
  if (length > kRowsBytes / 4 || length % cpu::kLineBytes != 0 || at % cpu::kWordBytes != 0)
    return {};
  const Rows from = src.rows(length);
  const Rows to = dst.rows(length);
  if (from.count == 1 || to.count == 1) return {};
  const std::int64_t most = from.table || to.table ? left : std::min(left, kRowsBytes);
  const std::int64_t rows = std::min({from.count, to.count, most / length});
  // Too few to prefetch among themselves.
  if ((from.table || to.table) && rows * length < 2 * kRowsBytes) return {};
  return {from.base,
          to.base,
          at,
          at + rows * length,
          length,
          from.stride_bytes,
          to.stride_bytes,
          from.table,
          to.table,
          src.run_bytes() <= cpu::kShortRunBytes};
}

void transfer(Cursor src, Cursor dst, std::int64_t bytes, Stores stores, cpu::RunningSum* sum) {
  std::array<cpu::Run, kBatchRuns> batch;
  std::size_t count = 0;
  const std::byte* src_end = nullptr;
  const std::byte* dst_end = nullptr;
  for (std::int64_t at = 0; at < bytes;) {
    const std::int64_t length = std::min({src.contiguous(), dst.contiguous(), bytes - at});
    if (count == batch.size()) cpu::copy_runs({batch.data(), std::exchange(count, 0)}, stores, sum);
    if (const cpu::Run rows = find_rows(src, dst, at, length, bytes - at); rows.row_bytes != 0) {
      batch[count++] = rows;
      src.advance(length, (rows.end - at) / length);
      dst.advance(length, (rows.end - at) / length);
      src_end = nullptr;
      at = rows.end;
      continue;
    }
    if (count != 0 && src.data() == src_end && dst.data() == dst_end) {
      cpu::Run& run = batch[count - 1];
      run.end += length;
      run.short_source = run.short_source && run.end - run.begin <= cpu::kShortRunBytes;
    } else {
      batch[count++] = {
          src.data(), dst.data(), at,      at + length, 0,
          0,          0,          nullptr, nullptr,     src.run_bytes() <= cpu::kShortRunBytes};
    }
    src_end = src.data() + length;
    dst_end = dst.data() + length;
    src.advance(length);
    dst.advance(length);
    at += length;
  }
  cpu::copy_runs({batch.data(), count}, stores, sum);
  if (stores == Stores::non_temporal) cpu::flush_non_temporal_stores();
}

}  // namespace

void copy(std::span<const Walk> src, std::span<const Walk> dst, std::int64_t offset,
          std::int64_t bytes, Stores stores) {
  transfer({src, offset}, {dst, offset}, bytes, stores, nullptr);
}

void copy_dense(Direction direction, std::span<const Walk> walks, std::int64_t offset,
                std::span<std::byte> dense, Stores stores) {
  const Walk flat = Walk::flat(dense);
  Cursor src(walks, offset);
  Cursor dst({&flat, 1}, 0);
  if (direction == Direction::scatter) std::swap(src, dst);
  transfer(src, dst, std::ssize(dense), stores, nullptr);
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
