#include "kernels/marlin.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace kvlane::marlin {

void pack(const std::byte* plain, std::int64_t stride, const Rows& rows, std::byte* packed) {
  const auto place = [&](std::int64_t row, std::int64_t column) {
    return packed + weight_offset(rows.first + row, rows.first_column + column, rows.padded_rows);
  };
  const std::int64_t head = std::min(rows.columns, -rows.first_column & (kTileColumns - 1));
  const std::int64_t whole = head + (rows.columns - head) / kTileColumns * kTileColumns;
  // A row puts four words into each tile. Rows 8 apart are neighbours there, so a tile is filled
  // before the next is begun.
  for (std::int64_t column = head; column < whole; column += kTileColumns) {
    for (std::int64_t row = 0; row < rows.count; ++row) {
      std::array<std::byte, kTileColumns> in{};
      std::array<std::byte, kTileColumns> out{};
      std::memcpy(in.data(), plain + row * stride + column, in.size());
      for (std::size_t i = 0; i < 8; ++i) {
        out[2 * i] = in[i];
        out[2 * i + 1] = in[i + 8];
      }
      std::byte* first = place(row, column);
      for (std::size_t word = 0; word < 4; ++word)
        std::memcpy(first + 32 * word, &out[4 * word], 4);
    }
  }
  for (const auto& [first, end] :
       {std::pair<std::int64_t, std::int64_t>(0, head), std::pair(whole, rows.columns)}) {
    for (std::int64_t column = first; column < end; ++column) {
      for (std::int64_t row = 0; row < rows.count; ++row)
        *place(row, column) = plain[row * stride + column];
    }
  }
}

void unpack(const std::byte* packed, const Rows& rows, std::byte* plain) {
  for (std::int64_t row = 0; row < rows.count; ++row) {
    for (std::int64_t column = 0; column < rows.columns; ++column) {
      *plain++ =
          packed[weight_offset(rows.first + row, rows.first_column + column, rows.padded_rows)];
    }
  }
}

}  // namespace kvlane::marlin
