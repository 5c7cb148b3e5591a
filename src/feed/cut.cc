#include "feed/cut.h"

#include <bit>
#include <utility>

#include "core/float_format.h"
#include "core/numbers.h"
#include "kernels/checksum.h"

namespace kvlane::feed {
namespace {

constexpr std::int64_t kPadding = 16;  // What a GPU's thread moves at once.

bool is_e4m3(DType dtype) {
  return dtype == DType::float8_e4m3fn || dtype == DType::float8_e4m3fnuz;
}

Range range_in(WordReader& words, Range all) {
  const std::int64_t first = words.number(all.first, all.end() - 1);
  return {first, words.number(1, all.end() - first)};
}

void read_cells(WordReader& words, Cut& cut) {
  cut.cell = {words.number(1, kMaxCutElements), words.number(1, kMaxCutElements)};
  cut.rows = range_in(words, rows_of(cut.box));
  cut.columns = range_in(words, columns_of(cut.box));
  cut.granularity = words.one_up_to(Granularity::group);
  cut.power_of_two = words.flag();
  if (cut.kind != Cut::Kind::by_given) return;
  for (std::int64_t cell = cut.cells() * (cut.compares() ? 2 : 1); cell > 0 && words.ok(); --cell) {
    const auto bits = static_cast<std::uint32_t>(words.number(0, 0x7F7FFFFF));  // Finite.
    cut.given.push_back(std::bit_cast<float>(bits));
  }
}

}  // namespace

bool can_convert(DType from, DType to) {
  return from == to || (is_wide(from) && is_wide(to)) ||
         (from == DType::float8_e4m3fn && is_e4m3(to));
}

Cut Cut::read(WordReader& words, const Shape& shape, DType dtype) {
  Cut cut{.kind = words.one_up_to(Kind::stored),
          .dtype = words.one_up_to(DType::int32),
          .transposed = words.flag()};
  cut.room = words.number(0, kMaxCutBytes);
  words.require(!cut.compares() ||
                (cut.room >= kLeastRoom && cut.kind != Kind::digest && cut.kind != Kind::stored));
  const bool is_matrix = cut.transposed || cut.has_cells();
  words.require(!is_matrix || shape.size() >= 2);
  if (!words.ok()) return cut;
  cut.box = words.box_in(turned(shape, cut.transposed));
  const std::int64_t elements = volume(cut.box);
  words.require(elements <= kMaxCutElements);
  words.require(!is_matrix || elements == rows_of(cut.box).count * columns_of(cut.box).count);
  if (words.ok() && cut.has_cells()) read_cells(words, cut);
  const bool quantizes = cut.has_cells() && cut.kind != Kind::stored;
  words.require(quantizes ? is_wide(dtype) && is_e4m3(cut.dtype) : can_convert(dtype, cut.dtype));
  if (!words.ok()) return cut;
  const std::int64_t room = std::exchange(cut.room, 0);
  words.require(cut.bytes() <= kMaxCutBytes);  // One that compares is first made without that.
  cut.room = room;
  words.require(cut.bytes() <= kMaxCutBytes);
  return cut;
}

void Cut::write(Words& words) const {
  words.insert(words.end(), {static_cast<std::int64_t>(kind), static_cast<std::int64_t>(dtype),
                             transposed ? 1 : 0, room});
  put_box(words, box);
  if (!has_cells()) return;
  words.insert(words.end(), {cell.rows, cell.columns});
  put_box(words, {rows, columns});
  words.insert(words.end(), {static_cast<std::int64_t>(granularity), power_of_two ? 1 : 0});
  for (const float largest : given) words.push_back(std::bit_cast<std::uint32_t>(largest));
}

std::int64_t Cut::cells_down() const {
  return has_cells() ? divide_up(rows_of(box).count, cell.rows) : 1;
}

std::int64_t Cut::cells_across() const {
  return has_cells() ? divide_up(columns_of(box).count, cell.columns) : 1;
}

std::int64_t Cut::value_bytes() const {
  return (has_cells() ? rows.count * columns.count : volume(box)) * element_bytes(dtype);
}

std::int64_t Cut::floats_at() const {
  if (!has_values()) return 0;
  return round_up(compares() ? room * kChangeBytes : value_bytes(), kPadding);
}

std::int64_t Cut::float_bytes() const {
  if (kind == Kind::digest) return sizeof(Checksum);
  if (kind == Kind::by_given) return 0;
  return cells() * element_bytes(DType::float32) * (compares() && !has_values() ? 2 : 1);
}

std::int64_t Cut::bytes() const {
  return floats_at() + round_up(float_bytes(), kPadding) + (lists_changes() ? kSummaryBytes : 0);
}

}  // namespace kvlane::feed
