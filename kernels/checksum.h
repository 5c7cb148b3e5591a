#pragma once

#include <cstdint>

namespace kvlane {

// The checksum of a chunk. Read the bytes as little-endian 64-bit words, the last padded with
// zeros. With x = word[i] ^ (seed + i * kChecksumStep), and all arithmetic modulo 2^64:
//
//   words    = the sum of word[i]
//   products = the sum of (x mod 2^32) * (x / 2^32)
//
// `words` catches every change within one word; `products` ties each word to its place and to the
// seed. Being plain sums, they can be taken in any order and in pieces of any size, so they ride
// along in a copy whatever its runs, and suit a GPU. They guard against faults, not attackers.
struct Checksum {
  std::uint64_t words = 0;
  std::uint64_t products = 0;

  friend bool operator==(const Checksum&, const Checksum&) = default;
  friend Checksum operator+(const Checksum& a, const Checksum& b) {
    return {a.words + b.words, a.products + b.products};
  }
};

inline constexpr std::uint64_t kChecksumStep = 0x9E3779B97F4A7C15;

// The seed of a piece that begins at that byte of the chunk, which must be the first of a word.
inline std::uint64_t seed_at(std::uint64_t seed, std::int64_t offset) {
  return seed + static_cast<std::uint64_t>(offset / 8) * kChecksumStep;
}

}  // namespace kvlane
