// A chunk's checksum on a GPU: in the registers of the kernel that moves the chunk, or by itself.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "kernels/checksum.h"
#include "kernels/cuda/elements.h"

namespace kvlane::cuda {

// In the GPU's memory, and zero before the launch.
struct Tally {
  Checksum sum{};
  std::uint32_t arrivals = 0;
};

struct Summing {
  const std::byte* chunk = nullptr;  // Aligned to a Vector.
  std::uint64_t seed = 0;
  Tally* tally = nullptr;
  Checksum* result = nullptr;  // It may be pinned, so that the host needs no copy to read it.
};

// One thread's share of the sum. Each `place` is that of a whole word of the chunk.
class Adder {
 public:
  KVLANE_BODY explicit Adder(const Summing& summing) : summing_(summing) {}

  KVLANE_BODY void add(std::uint64_t word, const std::byte* place) {
    const auto index = static_cast<std::uint64_t>(place - summing_.chunk) / 8;
    const std::uint64_t x = word ^ (summing_.seed + index * kChecksumStep);
    words_ += word;
    products_ += (x & 0xFFFFFFFF) * (x >> 32);
  }

  KVLANE_BODY void add(Vector vector, const std::byte* place) {
    const auto pair = std::bit_cast<std::array<std::uint64_t, 2>>(vector);
    add(pair[0], place);
    add(pair[1], place + 8);
  }

  // `count` elements of `bytes` bytes, which make whole words.
  KVLANE_BODY void add(const Codes& codes, std::uint32_t bytes, std::uint32_t count,
                       const std::byte* place) {
    if (bytes == 1) return add_codes<1>(codes, count, place);
    if (bytes == 2) return add_codes<2>(codes, count, place);
    add_codes<4>(codes, count, place);
  }

  // Every thread of the launch must call it.
  KVLANE_BODY void finish(Thread thread) const {
    Tally& tally = *summing_.tally;
    add_to(&tally.sum.words, words_);
    add_to(&tally.sum.products, products_);
    if (!is_last(&tally.arrivals, thread)) return;
    const volatile Checksum& sum = tally.sum;
    *summing_.result = {sum.words, sum.products};
  }

 private:
  template <std::uint32_t kBytes>
  KVLANE_BODY void add_codes(const Codes& codes, std::uint32_t count, const std::byte* place) {
    KVLANE_UNROLL
    for (std::size_t first = 0; first < kLanes; first += 8 / kBytes) {
      std::uint64_t word = 0;
      KVLANE_UNROLL
      for (std::size_t i = 0; i < 8 / kBytes; ++i)
        word |= std::uint64_t{codes[first + i]} << std::size_t{8} * kBytes * i;
      if (first < count) add(word, place + first * kBytes);
    }
  }

  const Summing& summing_;
  std::uint64_t words_ = 0;
  std::uint64_t products_ = 0;
};

// For a chunk that was moved in units of less than a word.
struct Sum {
  [[nodiscard]] constexpr std::int64_t threads() const { return bytes / 256 + 1; }

  KVLANE_BODY void operator()(Thread thread) const {
    Adder adder(summing);
    const std::byte* data = summing.chunk;
    const std::int64_t step = std::int64_t{thread.blocks} * kThreads * 16;
    for (std::int64_t at = std::int64_t{thread.in_grid()} * 16; at < bytes; at += step) {
      std::array<std::uint64_t, 2> pair{};
      if (at + 16 <= bytes) {
        pair = std::bit_cast<decltype(pair)>(load<Vector>(data + at));
      } else {
        KVLANE_UNROLL
        for (int i = 0; i < 16; ++i) {
          if (at + i < bytes)
            pair[i / 8] |= std::uint64_t{load<std::uint8_t>(data + at + i)} << i % 8 * 8;
        }
      }
      adder.add(pair[0], data + at);
      if (at + 8 < bytes) adder.add(pair[1], data + at + 8);
    }
    adder.finish(thread);
  }

  Summing summing;
  std::int64_t bytes;
};

}  // namespace kvlane::cuda
