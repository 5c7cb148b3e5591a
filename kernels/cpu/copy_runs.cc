#include "kernels/cpu/copy_runs.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include <fmt/core.h>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/copy_runs.cc"
#include <hwy/foreach_target.h>  // Before highway.h.

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "kernels/cpu/unaligned-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvlane::cpu::HWY_NAMESPACE {
namespace {

static_assert(std::endian::native == std::endian::little);

// The hardware's own prefetcher starts over at every run and page, so we look ahead across them.
constexpr std::int64_t kPrefetchBytes = 2048;
// Below this, a run's partial first and last lines cost more than non-temporal stores save on the
// rest.
constexpr std::int64_t kRaggedStreamBytes = 1024;

using Words = hn::CappedTag<std::uint64_t, kLineBytes / kWordBytes>;
using Vector = hn::Vec<Words>;

// The low half of each word times its high half.
HWY_INLINE Vector multiply_halves(Vector x) {
#if HWY_TARGET == HWY_SCALAR
  return hn::Set(Words(), (hn::GetLane(x) & 0xFFFFFFFF) * (hn::GetLane(x) >> 32));
#else
  const hn::Repartition<std::uint32_t, Words> halves;
  return hn::MulEven(hn::BitCast(halves, x), hn::BitCast(halves, hn::ShiftRight<32>(x)));
#endif
}

HWY_INLINE std::uint64_t key_at(const RunningSum& sum, std::int64_t position) {
  return seed_at(sum.seed, position);
}

// Each lane's key, less that of lane 0.
HWY_INLINE Vector lane_keys() {
  constexpr std::uint64_t kStep = kChecksumStep;
  alignas(kLineBytes) static constexpr std::array<std::uint64_t, 8> kKeys = {
      0, kStep, 2 * kStep, 3 * kStep, 4 * kStep, 5 * kStep, 6 * kStep, 7 * kStep};
  return hn::Load(Words(), kKeys.data());
}

HWY_INLINE void accumulate(Vector data, Vector& keys, Vector& words, Vector& products) {
  words = hn::Add(words, data);
  products = hn::Add(products, multiply_halves(hn::Xor(data, keys)));
  keys = hn::Add(keys, hn::Set(Words(), hn::Lanes(Words()) * kChecksumStep));
}

// Modulo 2^64. With AVX-512, SumOfLanes is an intrinsic that GCC writes with signed additions.
HWY_INLINE std::uint64_t wrapping_sum(Vector x) {
  alignas(kLineBytes) std::array<std::uint64_t, kLineBytes / kWordBytes> lanes{};
  hn::Store(x, Words(), lanes.data());
  return std::accumulate(lanes.begin(), lanes.begin() + hn::Lanes(Words()), std::uint64_t{0});
}

HWY_INLINE void fold(Vector words, Vector products, Checksum& into) {
  into.words += wrapping_sum(words);
  into.products += wrapping_sum(products);
}

// Reads the chunk up to `end` in a pass of its own, for bytes that a copy didn't add on its way.
HWY_NOINLINE void sum_up_to(RunningSum& sum, std::int64_t end) {
  const auto step = static_cast<std::int64_t>(hn::Lanes(Words())) * kWordBytes;
  std::int64_t at = sum.summed_bytes;
  Vector keys = hn::Add(lane_keys(), hn::Set(Words(), key_at(sum, at)));
  Vector words = hn::Zero(Words());
  Vector products = hn::Zero(Words());
  for (; at + step <= end; at += step)
    accumulate(load(Words(), sum.chunk + at), keys, words, products);
  fold(words, products, sum.value);

  for (; at < end; at += kWordBytes) {
    std::uint64_t word = 0;
    std::memcpy(&word, sum.chunk + at, std::min(kWordBytes, end - at));
    const std::uint64_t x = word ^ key_at(sum, at);
    sum.value.words += word;
    sum.value.products += (x & 0xFFFFFFFF) * (x >> 32);
  }
  sum.summed_bytes = at;
}

// The part of a copy over which both it and the prefetch stay within one run.
struct Piece {
  std::int64_t bytes;
  const std::byte* src_ahead;
  const std::byte* dst_ahead;
  bool short_source;
};

// For the lines [at, end) of `run`. It moves `ahead` on, no further than `last`.
HWY_INLINE Piece next_piece(const Run& run, std::int64_t at, std::int64_t end, const Run*& ahead,
                            const Run* last) {
  const std::int64_t target = run.begin + at + kPrefetchBytes;
  while (ahead != last && ahead->end <= target) ++ahead;
  if (target >= ahead->end) return {end - at, run.src + at, run.dst + at, false};
  return {std::min(end - at, (ahead->end - target + kLineBytes - 1) & -kLineBytes),
          ahead->src + (target - ahead->begin), ahead->dst + (target - ahead->begin),
          ahead->short_source};
}

// A plain prefetch leaves the line in another core's cache too, and the store must then ask again.
HWY_INLINE void prefetch_to_write(const std::byte* line) {
#if HWY_ARCH_X86
  asm volatile("prefetchw (%0)" : : "r"(line));
#else
  __builtin_prefetch(line, 1);
#endif
}

// Copies whole lines, and prefetches as many, into the cache of that level.
template <bool kSum, bool kStream, int kLevel>
HWY_INLINE void copy_lines_as(const std::byte* src, std::byte* dst, Piece piece, Vector& keys,
                              Vector& words, Vector& products) {
  const auto step = static_cast<std::int64_t>(hn::Lanes(Words())) * kWordBytes;
  for (std::int64_t line = 0; line < piece.bytes; line += kLineBytes) {
    __builtin_prefetch(piece.src_ahead + line, 0, /*locality=*/4 - kLevel);
    if constexpr (!kStream) prefetch_to_write(piece.dst_ahead + line);
    for (std::int64_t lane = 0; lane < kLineBytes; lane += step) {
      const Vector data = load(Words(), src + line + lane);
      if constexpr (kStream) {
        hn::Stream(data, Words(), reinterpret_cast<std::uint64_t*>(dst + line + lane));
      } else {
        store(data, Words(), dst + line + lane);
      }
      if constexpr (kSum) accumulate(data, keys, words, products);
    }
  }
}

// The L2 cache can wait for more lines at once than the L1, which is what short runs need. On long
// ones, prefetches into it only get in the way of the hardware's.
template <bool kSum>
HWY_INLINE void copy_lines(const std::byte* src, std::byte* dst, const Piece& piece, bool stream,
                           Vector& keys, Vector& words, Vector& products) {
  if (piece.short_source) {
    stream ? copy_lines_as<kSum, true, 2>(src, dst, piece, keys, words, products)
           : copy_lines_as<kSum, false, 2>(src, dst, piece, keys, words, products);
  } else {
    stream ? copy_lines_as<kSum, true, 1>(src, dst, piece, keys, words, products)
           : copy_lines_as<kSum, false, 1>(src, dst, piece, keys, words, products);
  }
}

// Each row prefetches the same row of `next`, or with a table a later one of its own run.
template <bool kSum>
HWY_INLINE void copy_rows(const Run& run, const Run& next, Stores stores, RunningSum* sum,
                          Vector& words, Vector& products) {
  Vector keys = hn::Zero(Words());
  if constexpr (kSum) {
    if (sum->summed_bytes != run.begin) sum_up_to(*sum, run.begin);
    keys = hn::Add(lane_keys(), hn::Set(Words(), key_at(*sum, run.begin)));
    sum->summed_bytes = run.end;
  }
  const bool stream = stores == Stores::non_temporal &&
                      (reinterpret_cast<std::intptr_t>(run.dst) | run.dst_stride) % kLineBytes == 0;
  const Run rows = run;  // A copy, which the stores can't be taken to change.
  const std::int64_t count = (rows.end - rows.begin) / rows.row_bytes;
  const bool listed = rows.src_table != nullptr || rows.dst_table != nullptr;
  const std::int64_t lead = listed ? kPrefetchBytes / rows.row_bytes : 0;
  const std::byte* src_ahead = listed ? rows.src : next.src;
  const std::byte* dst_ahead = listed ? rows.dst : next.dst;
  const auto src_at = [&](std::int64_t row) {
    return (rows.src_table ? rows.src_table[row] : row) * rows.src_stride;
  };
  const auto dst_at = [&](std::int64_t row) {
    return (rows.dst_table ? rows.dst_table[row] : row) * rows.dst_stride;
  };
  for (std::int64_t row = 0; row < count; ++row) {
    const std::int64_t later = std::min(row + lead, count - 1);
    const Piece piece{rows.row_bytes, src_ahead + src_at(later), dst_ahead + dst_at(later),
                      rows.short_source};
    copy_lines<kSum>(rows.src + src_at(row), rows.dst + dst_at(row), piece, stream, keys, words,
                     products);
  }
}

// A run is a head, a body of whole lines and a tail. The body is summed in registers. Heads and
// tails, which may share a word with the next run, are summed from the chunk once they are there.
template <bool kSum>
void copy_all(std::span<const Run> runs, Stores stores, RunningSum* sum) {
  Vector keys = hn::Zero(Words());
  Vector words = hn::Zero(Words());
  Vector products = hn::Zero(Words());
  const Run* ahead = runs.data();

  for (const Run& run : runs) {
    if (run.row_bytes != 0) {
      copy_rows<kSum>(run, *std::min(&run + 1, &runs.back()), stores, sum, words, products);
      continue;
    }
    const std::int64_t bytes = run.end - run.begin;
    const std::int64_t to_line = -reinterpret_cast<std::intptr_t>(run.dst) & (kLineBytes - 1);
    const std::int64_t to_word = kSum ? -run.begin & (kWordBytes - 1) : 0;
    const bool whole_lines = to_line == 0 && bytes % kLineBytes == 0;
    const bool stream = stores == Stores::non_temporal &&
                        (whole_lines || bytes >= kRaggedStreamBytes) &&
                        (!kSum || to_line % kWordBytes == to_word);
    const std::int64_t head = stream ? to_line : to_word;
    if (bytes < head + kLineBytes) {
      std::memmove(run.dst, run.src, bytes);
      continue;
    }
    const std::int64_t tail = bytes - (bytes - head) % kLineBytes;

    if (head != 0) std::memmove(run.dst, run.src, head);
    if constexpr (kSum) {
      if (sum->summed_bytes != run.begin + head) sum_up_to(*sum, run.begin + head);
      keys = hn::Add(lane_keys(), hn::Set(Words(), key_at(*sum, run.begin + head)));
      sum->summed_bytes = run.begin + tail;
    }
    for (std::int64_t at = head; at < tail;) {
      const Piece piece = next_piece(run, at, tail, ahead, &runs.back());
      copy_lines<kSum>(run.src + at, run.dst + at, piece, stream, keys, words, products);
      at += piece.bytes;
    }
    if (tail != bytes) std::memmove(run.dst + tail, run.src + tail, bytes - tail);
  }
  if constexpr (kSum) fold(words, products, sum->value);
}

void copy_batch(std::span<const Run> runs, Stores stores, RunningSum* sum) {
  if (sum != nullptr) {
    copy_all<true>(runs, stores, sum);
  } else {
    copy_all<false>(runs, stores, sum);
  }
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace kvlane::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvlane::cpu {

HWY_EXPORT(copy_batch);
HWY_EXPORT(sum_up_to);
HWY_EXPORT(target_name);

void copy_runs(std::span<const Run> runs, Stores stores, RunningSum* sum) {
  HWY_DYNAMIC_DISPATCH(copy_batch)(runs, stores, sum);
}

Checksum finish_sum(RunningSum sum, std::int64_t bytes) {
  HWY_DYNAMIC_DISPATCH(sum_up_to)(sum, bytes);
  return sum.value;
}

void flush_non_temporal_stores() { hwy::FlushStream(); }

}  // namespace kvlane::cpu

std::string kvlane::simd_target() {
  using namespace cpu;  // NOLINT(google-build-using-namespace): the macro takes a bare name
  return HWY_DYNAMIC_DISPATCH(target_name)();
}

std::string kvlane::highway_version() {
  return fmt::format("{}.{}.{}", HWY_MAJOR, HWY_MINOR, HWY_PATCH);
}
#endif
