// A cut is the unit of a transfer of weights: a small box of one slice, and what to make of it.
// Its answer is the values, and then some floats. Each of the two is padded with zeros. If the cut
// compares, the values are a list of changes, and a summary of those comes last.
#pragma once

#include <cstdint>
#include <vector>

#include "feed/words.h"
#include "weights/plan/scheme.h"

namespace kvlane::feed {

// The longest answer, which fits any chunk; and the most elements that a cut may have read.
inline constexpr std::int64_t kMaxCutBytes = 504 << 10;
inline constexpr std::int64_t kMaxCutElements = 1 << 20;

// A change takes four bytes. The least room is for a checksum's.
inline constexpr std::int64_t kChangeBytes = 4;
inline constexpr std::int64_t kLeastRoom = 4;
inline constexpr std::int64_t kSummaryBytes = 32;

struct Cut {
  // The wire has these numbers.
  enum class Kind : std::uint8_t {
    convert,   // The values in `dtype`, and their largest magnitude.
    digest,    // Only the checksum of those values.
    quantize,  // The window's values as FP8, and each cell's largest magnitude.
    maxima,    // Only those magnitudes, for cells that reach into other cuts.
    by_given,  // Only the values, with the magnitudes that come with the cut.
    stored,    // The values of a shard's FP8 matrix, and the scale at each cell's corner.
  };

  // For a slice of that shape and dtype. What it has read is valid only if the reader is ok.
  static Cut read(WordReader& words, const Shape& shape, DType dtype);
  // Without the slice's number, which leads it.
  void write(Words& words) const;

  [[nodiscard]] bool has_cells() const { return kind >= Kind::quantize; }
  [[nodiscard]] bool has_values() const { return kind != Kind::digest && kind != Kind::maxima; }
  [[nodiscard]] bool compares() const { return room != 0; }
  [[nodiscard]] bool lists_changes() const { return compares() && has_values(); }
  [[nodiscard]] std::int64_t cells_down() const;
  [[nodiscard]] std::int64_t cells_across() const;
  [[nodiscard]] std::int64_t cells() const { return cells_down() * cells_across(); }
  // The box whose values are sent.
  [[nodiscard]] Box window() const { return has_cells() ? with_matrix(box, rows, columns) : box; }

  [[nodiscard]] std::int64_t value_bytes() const;  // Of the window, whether they are sent or not.
  [[nodiscard]] std::int64_t floats_at() const;    // In the answer.
  [[nodiscard]] std::int64_t float_bytes() const;
  [[nodiscard]] std::int64_t bytes() const;

  std::int64_t slice = 0;  // In its holder's catalog.
  Kind kind = Kind::convert;
  DType dtype = DType::bfloat16;
  bool transposed = false;  // The slice's last two axes are swapped, before all that follows.
  Box box{};                // Within the slice.

  // With cells, the box is one matrix, and their grid begins at its corner.
  weights::Block cell{};
  Range rows{};  // The window, which is within the box, and counted as that is.
  Range columns{};
  Granularity granularity = Granularity::tensor;
  bool power_of_two = false;
  std::vector<float> given{};

  // For so many changes since the previous version. Above 0, the cut compares: `maxima` are then
  // answered, and `given`, for the new weights and then again for the previous ones.
  std::int64_t room = 0;
};

// Whether a holder makes `to` of `from`, without quantizing.
bool can_convert(DType from, DType to);

}  // namespace kvlane::feed
