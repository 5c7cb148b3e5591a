#include "weights/plan/scales.h"

#include <limits>

#include "core/error.h"
#include "core/numbers.h"

namespace kvlane::weights {
namespace {

// Half of float32's range, so that a scale may be doubled.
constexpr float kMostScale = std::numeric_limits<float>::max() / 2;

}  // namespace

Granularity granularity_of(const Shape& shape, std::int64_t rows) {
  if (count_elements(shape) == 1) return Granularity::tensor;
  if (shape == Shape{rows} || shape == Shape{rows, 1}) return Granularity::channel;
  return shape.size() < 2 ? Granularity::tensor : Granularity::block;
}

Result<Scales> Scales::read(const Source& source, const Scheme& scheme, std::int64_t rows,
                            std::int64_t columns, bool or_single) {
  const Shape shape = source.shape();
  const bool single = or_single && shape.size() < 2 && count_elements(shape) == 1;
  Scales scales{.block = single ? Block{rows, columns} : scheme.block_of(rows, columns)};
  const std::int64_t grid_rows = divide_up(rows, scales.block.rows);
  scales.grid_columns = divide_up(columns, scales.block.columns);
  const Shape grid{grid_rows, scales.grid_columns};
  const bool as_vector = shape.size() < 2 && grid == Shape{count_elements(shape), 1};
  if (!as_vector && shape != grid && shape != Shape{grid[0], 1, grid[1], 1}) {
    return fail(ErrorKind::mismatch,
                "{} has shape {}, but a [{}, {}] weight with a scale per {} needs {}",
                source.label(), format_shape(shape), rows, columns, name_of(scheme.granularity),
                format_shape(grid));
  }
  // Other tools give an all-zero block the scale 0.
  KVLANE_ASSIGN(scales.values, source.read_floats());
  for (const float value : scales.values) KVLANE_TRY(check_scale(source, value, /*or_zero=*/true));
  return scales;
}

bool is_divisor(float scale) {
  return scale >= std::numeric_limits<float>::min() && scale <= kMostScale;
}

Result<> check_scale(const Source& source, float value, bool or_zero) {
  if (is_divisor(value) || (or_zero && value >= 0 && value <= kMostScale)) return {};
  return fail(ErrorKind::corrupt, "{} holds {}; a scale must be positive and finite",
              source.label(), value);
}

}  // namespace kvlane::weights
