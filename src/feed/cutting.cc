#include "feed/cutting.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "core/error.h"
#include "core/float_format.h"
#include "core/numbers.h"
#include "kernels/copy.h"

namespace kvlane::feed {
namespace {

// It lasts until the thread's next call with the same number.
std::byte* room(std::size_t number, std::int64_t bytes) {
  thread_local std::array<std::vector<std::byte>, 2> rooms;
  std::vector<std::byte>& kept = rooms.at(number);
  if (std::ssize(kept) < bytes) kept.resize(bytes);
  return kept.data();
}

// Returns the largest magnitude.
Result<float> convert_box(const Array& array, DType dtype, std::byte* to) {
  const DType from = array.dtype();
  const std::int64_t count = array.bytes() / element_bytes(from);
  const bool converts = from != dtype && is_wide(from);
  std::byte* read = converts ? room(0, array.bytes()) : to;
  KVLANE_TRY(array.copy(Direction::gather, read));
  const float largest = float_format(from) ? amax(read, from, count) : 0;
  if (converts) {
    convert(read, from, to, dtype, count);
  } else if (from != dtype) {
    halve_to_fnuz(to, to, count);
  }
  return largest;
}

// One row of the window. Its first cell may begin before it.
void quantize_row(const std::byte* row, DType from, const Cut& cut,
                  std::span<const Scaling> scalings, std::byte* to) {
  const std::int64_t first = cut.columns.first - columns_of(cut.box).first;
  const std::int64_t width = cut.cell.columns;
  const std::int64_t head = std::min(cut.columns.count, round_up(first, width) - first);
  const std::int64_t element = element_bytes(from);
  if (head != 0)
    convert(row + first * element, from, to, DType::float8_e4m3fn, head, scalings[first / width]);
  if (head == cut.columns.count) return;
  convert(row + (first + head) * element, from, to + head, DType::float8_e4m3fn,
          cut.columns.count - head, scalings.subspan((first + head) / width), width);
}

// One row of cells at a time, which is still in the core's cache when it is read again.
Result<> quantize_box(const Array& array, const Cut& cut, std::byte* answer) {
  const DType from = array.dtype();
  const Range all = rows_of(cut.box);
  const std::int64_t columns = columns_of(cut.box).count;
  const std::int64_t row_bytes = columns * element_bytes(from);
  Rows rows = array.rows(row_bytes);
  if (rows.base == nullptr) {
    rows = {room(0, array.bytes()), all.count, row_bytes};
    KVLANE_TRY(array.copy(Direction::gather, rows.base));
  }
  const auto row_at = [&](std::int64_t row) {
    return rows.base + (row - all.first) * rows.stride_bytes;
  };

  const bool given = cut.kind == Cut::Kind::by_given;
  std::vector<float> maxima = given ? cut.given : std::vector<float>(cut.cells());
  std::vector<Scaling> scalings(cut.cells_across());
  for (std::int64_t down = 0; down < cut.cells_down(); ++down) {
    const Range band = overlap({all.first + down * cut.cell.rows, cut.cell.rows}, all);
    const auto cells = std::span(maxima).subspan(down * scalings.size(), scalings.size());
    for (std::int64_t row = band.first; !given && row < band.end(); ++row)
      raise_amax(row_at(row), from, columns, cells, cut.cell.columns);
    if (!cut.has_values()) continue;
    std::ranges::transform(cells, scalings.begin(), [&](float largest) {
      return scaling_for(cut.granularity, scale_for(cut.granularity, largest, cut.power_of_two));
    });
    const Range wanted = overlap(band, cut.rows);
    for (std::int64_t row = wanted.first; row < wanted.end(); ++row) {
      quantize_row(row_at(row), from, cut, scalings,
                   answer + (row - cut.rows.first) * cut.columns.count);
    }
  }
  if (cut.has_values() && cut.dtype == DType::float8_e4m3fnuz)
    halve_to_fnuz(answer, answer, cut.rows.count * cut.columns.count);
  std::memcpy(answer + cut.floats_at(), maxima.data(), cut.float_bytes());
  return {};
}

}  // namespace

Array array_of(const Held& held, const Cut& cut) {
  const Box read = cut.kind == Cut::Kind::stored ? cut.window() : cut.box;
  const Array part = held.array.narrow(turned(read, cut.transposed));
  return cut.transposed ? part.transposed() : part;
}

void write_stored_scales(const Held& held, const Cut& cut, std::byte* floats) {
  KVLANE_ASSERT(held.member.has_value());
  const Range rows = rows_of(cut.box);
  const Range columns = columns_of(cut.box);
  for (std::int64_t row = rows.first; row < rows.end(); row += cut.cell.rows) {
    for (std::int64_t column = columns.first; column < columns.end(); column += cut.cell.columns) {
      const float scale = held.member->get_scale(row, column);
      std::memcpy(std::exchange(floats, floats + sizeof scale), &scale, sizeof scale);
    }
  }
}

Result<> cut_on_host(const Held& held, const Cut& cut, std::byte* answer) {
  // Padding lies only in the last bytes of the values and of the floats.
  for (const std::int64_t end : {cut.floats_at(), cut.bytes()}) {
    if (end != 0) std::fill_n(answer + end - 16, 16, std::byte{0});
  }
  const Array array = array_of(held, cut);
  std::byte* floats = answer + cut.floats_at();
  if (cut.kind == Cut::Kind::digest) {
    const std::int64_t bytes = volume(cut.box) * element_bytes(cut.dtype);
    std::byte* values = room(1, bytes);
    KVLANE_TRY(convert_box(array, cut.dtype, values));
    const Checksum sum = checksum({values, static_cast<std::size_t>(bytes)}, 0);
    std::memcpy(floats, &sum, sizeof sum);
    return {};
  }
  if (cut.has_cells() && cut.kind != Cut::Kind::stored) return quantize_box(array, cut, answer);
  KVLANE_ASSIGN(const float largest, convert_box(array, cut.dtype, answer));
  if (cut.kind == Cut::Kind::stored) {
    write_stored_scales(held, cut, floats);
  } else {
    std::memcpy(floats, &largest, sizeof largest);
  }
  return {};
}

}  // namespace kvlane::feed
