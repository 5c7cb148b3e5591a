// Copies between walks. Each works on a byte range, counted from the start of its first walk.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "kernels/checksum.h"
#include "kernels/walk.h"

namespace kvlane {

enum class Stores : std::uint8_t {
  cached,        // For bytes that this core will read soon.
  non_temporal,  // Past the caches: the target needn't be fetched first, and evicts nothing.
};

// For a copy of `total_bytes` in all. A large one would push itself out of the caches anyway.
inline Stores stores_for(std::int64_t total_bytes) {
  return total_bytes >= std::int64_t{8} << 20 ? Stores::non_temporal : Stores::cached;
}

// Copies [offset, offset + bytes) of `src` onto the same range of `dst`.
void copy(std::span<const Walk> src, std::span<const Walk> dst, std::int64_t offset,
          std::int64_t bytes, Stores stores);

// Copies `dense` from or to the walks, from their byte `offset` on.
void copy_dense(Direction direction, std::span<const Walk> walks, std::int64_t offset,
                std::span<std::byte> dense, Stores stores = Stores::cached);

// Fills `chunk` from `src`, and returns its checksum from the same pass.
Checksum gather(std::span<const Walk> src, std::int64_t offset, std::span<std::byte> chunk,
                std::uint64_t seed, Stores stores);

// Writes `chunk` to `dst`, and returns its checksum from the same pass.
Checksum scatter(std::span<const std::byte> chunk, std::span<const Walk> dst, std::int64_t offset,
                 std::uint64_t seed, Stores stores);

Checksum checksum(std::span<const std::byte> bytes, std::uint64_t seed);

// The instruction set that was chosen at run time, such as "AVX2".
std::string simd_target();
std::string highway_version();

}  // namespace kvlane
