#include "kernels/cpu/copy_runs.h"

#include <algorithm>
#include <array>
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

// The hardware's own prefetcher starts over at every run and page, so we look ahead across them:
// so far within a long run, and so far among rows that a table lists.
constexpr std::int64_t kPrefetchBytes = 2048;
constexpr std::int64_t kListedPrefetchBytes = 4096;
// It also follows several pages at once. So short runs are cut into strips of about a page, and so
// many of those are copied abreast.
constexpr std::int64_t kStripBytes = 4096;
constexpr std::size_t kAbreast = 4;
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

// Each lane's key, from that of lane 0.
HWY_INLINE Vector keys_of(std::uint64_t first) {
  constexpr std::uint64_t kStep = kChecksumStep;
  alignas(kLineBytes) static constexpr std::array<std::uint64_t, 8> kKeys = {
      0, kStep, 2 * kStep, 3 * kStep, 4 * kStep, 5 * kStep, 6 * kStep, 7 * kStep};
  return hn::Add(hn::Load(Words(), kKeys.data()), hn::Set(Words(), first));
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
  Vector keys = keys_of(seed_at(sum.seed, at));
  Vector words = hn::Zero(Words());
  Vector products = hn::Zero(Words());
  for (; at + step <= end; at += step)
    accumulate(load(Words(), sum.chunk + at), keys, words, products);
  fold(words, products, sum.value);

  for (; at < end; at += kWordBytes) {
    std::uint64_t word = 0;
    std::memcpy(&word, sum.chunk + at, std::min(kWordBytes, end - at));
    const std::uint64_t x = word ^ seed_at(sum.seed, at);
    sum.value.words += word;
    sum.value.products += (x & 0xFFFFFFFF) * (x >> 32);
  }
  sum.summed_bytes = at;
}

// A plain prefetch leaves the line in another core's cache too, and the store must then ask again.
HWY_INLINE void prefetch_to_write(const std::byte* line) {
#if HWY_ARCH_X86
  asm volatile("prefetchw (%0)" : : "r"(line));
#else
  __builtin_prefetch(line, 1);
#endif
}

// Whole lines that are contiguous on both sides.
struct Strip {
  const std::byte* src;
  std::byte* dst;
  std::int64_t position;  // In the copy.
  std::int64_t bytes;
  bool stream;

  [[nodiscard]] Strip from(std::int64_t at) const {
    return {src + at, dst + at, position + at, bytes - at, stream};
  }
};

template <std::size_t kCount>
using Strips = std::array<Strip, kCount>;

// A dense target is best left to the hardware's prefetcher.
enum class Target : std::uint8_t { streamed, dense, scattered };

// Copies the first `bytes` of each strip, a line of each in turn. It prefetches as much of each
// strip `ahead`, into the cache of that level. `keys` are those of position 0, and move on.
template <bool kSum, int kLevel, Target kTarget, std::size_t kCount>
HWY_INLINE void copy_lines_to(const Strips<kCount> strips, const Strips<kCount> ahead,
                              std::int64_t bytes, Vector& keys, Vector& words, Vector& products) {
  const auto step = static_cast<std::int64_t>(hn::Lanes(Words())) * kWordBytes;
  for (std::int64_t line = 0; line < bytes; line += kLineBytes) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kCount; ++i) {
      __builtin_prefetch(ahead[i].src + line, 0, /*locality=*/4 - kLevel);
      if constexpr (kTarget == Target::scattered) prefetch_to_write(ahead[i].dst + line);
      Vector line_keys = hn::Add(keys, hn::Set(Words(), seed_at(0, strips[i].position)));
      for (std::int64_t lane = 0; lane < kLineBytes; lane += step) {
        const Vector data = load(Words(), strips[i].src + line + lane);
        std::byte* to = strips[i].dst + line + lane;
        if constexpr (kTarget == Target::streamed) {
          hn::Stream(data, Words(), reinterpret_cast<std::uint64_t*>(to));
        } else {
          store(data, Words(), to);
        }
        if constexpr (kSum) accumulate(data, line_keys, words, products);
      }
    }
    keys = hn::Add(keys, hn::Set(Words(), seed_at(0, kLineBytes)));
  }
}

template <bool kSum, int kLevel, std::size_t kCount>
HWY_INLINE void copy_lines(const Strips<kCount>& strips, const Strips<kCount>& ahead,
                           std::int64_t bytes, bool scattered, Vector& keys, Vector& words,
                           Vector& products) {
  if (std::ranges::all_of(strips, &Strip::stream)) {
    copy_lines_to<kSum, kLevel, Target::streamed>(strips, ahead, bytes, keys, words, products);
  } else if (scattered) {
    copy_lines_to<kSum, kLevel, Target::scattered>(strips, ahead, bytes, keys, words, products);
  } else {
    copy_lines_to<kSum, kLevel, Target::dense>(strips, ahead, bytes, keys, words, products);
  }
}

// Each row prefetches the same row of `next`, or with a table a later one of its own run.
template <bool kSum, int kLevel>
HWY_INLINE void copy_rows(const Run& run, const Run& next, Stores stores, std::uint64_t seed,
                          Vector& words, Vector& products) {
  Vector keys = keys_of(seed_at(seed, run.begin));
  const bool stream = stores == Stores::non_temporal &&
                      (reinterpret_cast<std::intptr_t>(run.dst) | run.dst_stride) % kLineBytes == 0;
  const Run rows = run;  // A copy, which the stores can't be taken to change.
  const std::int64_t count = (rows.end - rows.begin) / rows.row_bytes;
  const bool listed = rows.src_table != nullptr || rows.dst_table != nullptr;
  const std::int64_t lead = listed ? kListedPrefetchBytes / rows.row_bytes : 0;
  const std::byte* src_ahead = listed ? rows.src : next.src;
  std::byte* dst_ahead = listed ? rows.dst : next.dst;
  const auto row_of = [&](const std::byte* src, std::byte* dst, std::int64_t row) {
    return Strips<1>{{{src + (rows.src_table ? rows.src_table[row] : row) * rows.src_stride,
                       dst + (rows.dst_table ? rows.dst_table[row] : row) * rows.dst_stride, 0,
                       rows.row_bytes, stream}}};
  };
  for (std::int64_t row = 0; row < count; ++row) {
    copy_lines<kSum, kLevel>(row_of(rows.src, rows.dst, row),
                             row_of(src_ahead, dst_ahead, std::min(row + lead, count - 1)),
                             rows.row_bytes, /*scattered=*/true, keys, words, products);
  }
}

// Strips that wait to be copied. The first half goes next, while the second is prefetched.
class StripQueue {
 public:
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] bool full() const { return size_ == 2 * kAbreast; }

  void push(const Strip& strip) {
    halves_[size_ / kAbreast][size_ % kAbreast] = strip;
    ++size_;
  }

  // As far as the strips are equally long they go abreast, and the rest of each goes alone.
  template <bool kSum>
  HWY_INLINE void copy_half(std::uint64_t seed, Vector& words, Vector& products) {
    auto& [now, next] = halves_;
    const std::size_t count = std::min(size_, kAbreast);
    size_ -= count;
    for (std::size_t i = size_; i < count; ++i) next[i] = now[i];
    const bool scattered = next[0].dst - now[0].dst != next[0].position - now[0].position;
    const std::int64_t common =
        count == kAbreast ? std::ranges::min(now, {}, &Strip::bytes).bytes : 0;
    Vector keys = keys_of(seed);
    copy_lines<kSum, 2>(now, next, common, scattered, keys, words, products);
    for (std::size_t i = 0; i < count; ++i) {
      if (now[i].bytes == common) continue;
      keys = keys_of(seed);
      copy_lines<kSum, 2, 1>({now[i].from(common)}, {next[i].from(common)}, now[i].bytes - common,
                             scattered, keys, words, products);
    }
    now = next;
  }

 private:
  std::array<Strips<kAbreast>, 2> halves_{};
  std::size_t size_ = 0;
};

// A run is a head, a body of whole lines and a tail. Rows are all body.
template <bool kSum>
HWY_INLINE Strip body_of(const Run& run, Stores stores) {
  const std::int64_t bytes = run.end - run.begin;
  if (run.row_bytes != 0) return {run.src, run.dst, run.begin, bytes, false};
  const std::int64_t to_line = -reinterpret_cast<std::intptr_t>(run.dst) & (kLineBytes - 1);
  const std::int64_t to_word = kSum ? -run.begin & (kWordBytes - 1) : 0;
  const bool whole_lines = to_line == 0 && bytes % kLineBytes == 0;
  const bool stream = stores == Stores::non_temporal &&
                      (whole_lines || bytes >= kRaggedStreamBytes) &&
                      (!kSum || to_line % kWordBytes == to_word);
  const std::int64_t head = std::min(bytes, stream ? to_line : to_word);
  return {run.src + head, run.dst + head, run.begin + head, (bytes - head) & -kLineBytes, stream};
}

// Bodies are summed in registers. The L2 cache can wait for more lines at once than the L1, which
// is what short runs need. On long ones, prefetches into it only get in the way of the hardware's.
template <bool kSum>
void copy_bodies(std::span<const Run> runs, Stores stores, RunningSum* sum) {
  const std::uint64_t seed = kSum ? sum->seed : 0;
  Vector words = hn::Zero(Words());
  Vector products = hn::Zero(Words());
  StripQueue queue;
  for (const Run& run : runs) {
    if (run.row_bytes != 0) {
      const Run& next = *std::min(&run + 1, &runs.back());
      if (run.short_source) {
        copy_rows<kSum, 2>(run, next, stores, seed, words, products);
      } else {
        copy_rows<kSum, 1>(run, next, stores, seed, words, products);
      }
      continue;
    }
    Strip body = body_of<kSum>(run, stores);
    // Non-temporal stores wait for nothing, so only a side that is fetched can gain from the queue.
    if (body.bytes > kShortRunBytes || (body.stream && !run.short_source)) {
      Vector keys = keys_of(seed);
      copy_lines<kSum, 1, 1>({body}, {body.from(kPrefetchBytes)}, body.bytes, /*scattered=*/false,
                             keys, words, products);
      continue;
    }
    for (std::int64_t strips = body.bytes / kStripBytes; body.bytes != 0; --strips) {
      Strip strip = body;
      if (strips > 1) strip.bytes = (body.bytes / strips) & -kLineBytes;
      body = body.from(strip.bytes);
      queue.push(strip);
      if (queue.full()) queue.copy_half<kSum>(seed, words, products);
    }
  }
  while (!queue.empty()) queue.copy_half<kSum>(seed, words, products);
  if constexpr (kSum) fold(words, products, sum->value);
}

// Heads and tails, which may share a word with the next run, are summed from the chunk once they
// are there.
template <bool kSum>
void copy_edges(std::span<const Run> runs, Stores stores, RunningSum* sum) {
  for (const Run& run : runs) {
    const Strip body = body_of<kSum>(run, stores);
    const Strip tail = body.from(body.bytes);
    if (body.position != run.begin) std::memmove(run.dst, run.src, body.position - run.begin);
    if (tail.position != run.end) std::memmove(tail.dst, tail.src, run.end - tail.position);
    if (!kSum || body.bytes == 0) continue;
    if (sum->summed_bytes != body.position) sum_up_to(*sum, body.position);
    sum->summed_bytes = tail.position;
  }
}

void copy_batch(std::span<const Run> runs, Stores stores, RunningSum* sum) {
  if (sum != nullptr) {
    copy_bodies<true>(runs, stores, sum);
    copy_edges<true>(runs, stores, sum);
  } else {
    copy_bodies<false>(runs, stores, sum);
    copy_edges<false>(runs, stores, sum);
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
