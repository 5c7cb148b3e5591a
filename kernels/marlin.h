// Where the Marlin kernel, which multiplies by FP8 weights on GPUs without FP8 arithmetic, expects
// each byte. A matrix has N rows (outputs) of K columns, and is stored in tiles of 64 by 16.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kvlane/tensor.h"

namespace kvlane::marlin {

inline constexpr std::int64_t kTileRows = 64;
inline constexpr std::int64_t kTileColumns = 16;
inline constexpr std::int64_t kLeastGroup = 32;  // Columns under one scale: 32, 64, 128 or all.
inline constexpr std::int64_t kMostGroup = 128;
inline constexpr float kScaleLimit = 256;

// The byte of element (row, column), in a matrix padded to `rows` rows.
constexpr std::int64_t weight_offset(std::int64_t row, std::int64_t column, std::int64_t rows) {
  const std::int64_t tile = column / kTileColumns * (rows / kTileRows) + row / kTileRows;
  return tile * kTileRows * kTileColumns + (row & 7) * 128 + (column >> 1 & 3) * 32 +
         (row >> 3 & 7) * 4 + (column & 1) * 2 + (column >> 3 & 1);
}

// Where a row's bias lies, and its scale if it has only one.
constexpr std::int64_t channel_index(std::int64_t row) {
  return (row & ~31) + (row >> 1 & 3) * 8 + (row >> 3 & 3) * 2 + (row & 1);
}

// Where a row's scale lies among those of one group of columns, if there are several groups.
constexpr std::int64_t group_index(std::int64_t row) {
  return (row & ~63) + (row & 7) * 8 + (row >> 3 & 7);
}

// The kernel widens FP8 by shifting its bits, and leaves the exponent's bias to the scales.
constexpr float scale_factor(DType activations) {
  return activations == DType::float16 ? 0x1p8F : 0x1p120F;
}

// Some consecutive rows and columns of a matrix that is padded to `padded_rows`.
struct Rows {
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t columns = 0;
  std::int64_t padded_rows = 0;
  std::int64_t first_column = 0;
};

// Writes only the bytes of `rows`, whose row-major source has them `stride` bytes apart.
void pack(const std::byte* plain, std::int64_t stride, const Rows& rows, std::byte* packed);
// The reverse, into dense rows.
void unpack(const std::byte* packed, const Rows& rows, std::byte* plain);

}  // namespace kvlane::marlin
