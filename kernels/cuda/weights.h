// The kernels that take a band of a matrix into a shard: amax, scales, and the store that
// quantizes and repacks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/numbers.h"
#include "kernels/cuda/elements.h"
#include "kernels/marlin.h"
#include "kernels/quantize.h"

namespace kvlane::cuda {

// Dense rows of fewer than 2^31 elements in all, under a grid of cells that begins where they do.
struct Band {
  [[nodiscard]] constexpr std::uint32_t cell_of(std::uint32_t row, std::uint32_t column) const {
    return cell_rows.divide(row) * across + cell_columns.divide(column);
  }
  [[nodiscard]] KVLANE_BODY Codes read(std::uint32_t row, std::uint32_t column,
                                       std::uint32_t count) const {
    return read_codes(data + (std::int64_t{row} * columns + column) * (format.bits / 8),
                      format.bits / 8, count);
  }

  const std::byte* data;
  FloatFormat format;
  std::uint32_t rows;
  std::uint32_t columns;
  Divisor cell_rows;
  Divisor cell_columns;
  std::uint32_t across;
};

// Raises each cell's amax, as kvlane::raise_amax does.
struct Amax {
  Amax(const Band& of, float* cells)
      : band(of),
        amax(reinterpret_cast<std::uint32_t*>(cells)),
        pieces_in_cell(divide_up(of.cell_columns.value(), kLanes)),
        pieces_in_row(std::int64_t{pieces_in_cell.value()} * of.across) {}

  [[nodiscard]] constexpr std::int64_t threads() const {
    return std::int64_t{band.rows} * pieces_in_row.value();
  }

  KVLANE_BODY void operator()(Thread thread) const {
    const std::uint32_t row = pieces_in_row.divide(thread.in_grid());
    const std::uint32_t piece = pieces_in_row.remainder(thread.in_grid());
    const std::uint32_t start = pieces_in_cell.divide(piece) * band.cell_columns.value();
    const std::uint32_t column = start + pieces_in_cell.remainder(piece) * kLanes;
    const std::uint32_t end = std::min(band.columns, start + band.cell_columns.value());
    if (row >= band.rows || column >= end) return;
    const Codes codes = band.read(row, column, std::min(+kLanes, end - column));
    std::uint32_t largest = 0;
    KVLANE_UNROLL
    for (std::uint32_t i = 0; i < kLanes; ++i)
      largest = std::max(largest, rank_of(band.format, codes[i]));
    raise_to(amax + band.cell_of(row, column), largest);
  }

  Band band;
  std::uint32_t* amax;
  Divisor pieces_in_cell;
  Divisor pieces_in_row;
};

struct FindScalings {
  [[nodiscard]] constexpr std::int64_t threads() const { return cells; }

  KVLANE_BODY void operator()(Thread thread) const {
    const std::uint32_t cell = thread.in_grid();
    if (cell < cells)
      scalings[cell] = scaling_for(granularity, scale_for(granularity, amax[cell], power_of_two));
  }

  const float* amax;
  Scaling* scalings;
  std::uint32_t cells;
  Granularity granularity;
  bool power_of_two;
};

// Where rows go: a row-major matrix of `columns`, or one in Marlin's layout.
struct Destination {
  std::byte* data;
  std::int64_t first_row;
  std::int64_t marlin_rows;  // 0 if it is row-major.
  FloatFormat format;
  bool halves;  // Its codes are then rewritten as by halve_to_fnuz.
};

// Writes a window of a band.
struct Store {
  [[nodiscard]] constexpr std::int64_t threads() const {
    return std::int64_t{rows} * pieces_in_row.value();
  }

  KVLANE_BODY void operator()(Thread thread) const {
    const std::uint32_t row = pieces_in_row.divide(thread.in_grid());
    const std::uint32_t column = pieces_in_row.remainder(thread.in_grid()) * kLanes;
    if (row >= rows) return;
    const std::uint32_t count = std::min(+kLanes, columns - column);
    Codes codes = band.read(first_row + row, first_column + column, count);
    KVLANE_UNROLL
    for (std::uint32_t i = 0; i < kLanes; ++i) {
      if (converts && i < count) {
        codes[i] =
            convert_code(codes[i], band.format, to.format,
                         scalings == nullptr
                             ? Scaling(scaling)
                             : scalings[band.cell_of(first_row + row, first_column + column + i)]);
      }
      if (to.halves && codes[i] == 0x80) codes[i] = 0;
      if (to.halves && (codes[i] & 0x7F) == 0x7F) codes[i] = 0x80;
    }
    if (to.marlin_rows != 0) return pack(codes, count, to.first_row + row, column);
    write_codes(codes, to.format.bits / 8, count,
                to.data + ((to.first_row + row) * columns + column) * (to.format.bits / 8));
  }

  // A thread has one row of a tile, which is four words. Padding gets the zeros that it has.
  KVLANE_BODY void pack(const Codes& codes, std::uint32_t count, std::int64_t row,
                        std::uint32_t column) const {
    static_assert(kLanes == marlin::kTileColumns);
    KVLANE_UNROLL
    for (std::uint32_t i = 0; i < kLanes / 2; i += 2) {
      if (i >= count) break;
      store(codes[i] | codes[i + 8] << 8 | codes[i + 1] << 16 | codes[i + 9] << 24,
            to.data + marlin::weight_offset(row, column + i, to.marlin_rows));
    }
  }

  Band band;
  std::uint32_t first_row;
  std::uint32_t rows;
  std::uint32_t first_column;
  std::uint32_t columns;
  Destination to;
  bool converts;
  Scaling scaling{};                  // For all,
  const Scaling* scalings = nullptr;  // or else for each cell.
  Divisor pieces_in_row{divide_up(columns, kLanes)};
};

// Moves any box of a matrix in Marlin's layout to or from dense rows, one byte for each thread.
struct Repack {
  [[nodiscard]] constexpr std::int64_t threads() const {
    return std::int64_t{rows} * columns.value();
  }

  KVLANE_BODY void operator()(Thread thread) const {
    const std::uint32_t at = thread.in_grid();
    if (columns.divide(at) >= rows) return;
    std::byte* place =
        packed + marlin::weight_offset(first_row + columns.divide(at),
                                       first_column + columns.remainder(at), marlin_rows);
    store(load<std::uint8_t>(unpacks ? place : dense + at), unpacks ? dense + at : place);
  }

  std::byte* dense;
  std::byte* packed;
  std::int64_t first_row;
  std::int64_t first_column;
  std::int64_t marlin_rows;
  std::uint32_t rows;
  Divisor columns;
  bool unpacks;
};

}  // namespace kvlane::cuda
