#include "feed/need.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/numbers.h"

namespace kvlane::feed {
namespace {

// A larger cell always takes a round of maxima.
constexpr std::int64_t kMostCellElements = 256 << 10;

// One axis of a grid of cells.
struct GridAxis {
  // The whole cells that `range` touches.
  [[nodiscard]] Range cover(Range range) const {
    const std::int64_t first = (range.first - all.first) / cell * cell;
    return overlap({all.first + first, round_up(range.end() - all.first, cell) - first}, all);
  }

  Range all;
  std::int64_t cell;
};

struct Grid {
  GridAxis rows;
  GridAxis columns;
  bool is_single = false;  // One scale covers the matrix, and perhaps others.
};

Grid grid_of(const Need& need) {
  if (need.stored_cell) {
    return {{rows_of(need.box), need.stored_cell->rows},
            {columns_of(need.box), need.stored_cell->columns}};
  }
  const std::int64_t columns = turned(need.tensor->shape, need.transposed).back();
  const weights::Scheme scheme = need.scheme.value_or(weights::Scheme());
  const weights::Block block = scheme.block_of(need.rows.count, columns);
  return {{need.rows, block.rows},
          {{0, columns}, block.columns},
          scheme.granularity == Granularity::tensor};
}

// A stretch of an axis: whole cells that one piece holds, or else some of one cell.
struct Stretch {
  Range read;
  Range wanted;
  bool is_whole;
};

// Each has at most `most` of the axis, or one whole cell.
std::vector<Stretch> stretches(GridAxis axis, Range held, Range wanted, std::int64_t most,
                               bool takes_whole) {
  std::vector<Stretch> all;
  wanted = overlap(wanted, held);
  const auto holds = [&](Range cells) { return overlap(cells, held).count == cells.count; };
  for (std::int64_t at = wanted.first; at < wanted.end(); at = all.back().wanted.end()) {
    const Range cell = axis.cover({at, 1});
    if (!takes_whole || !holds(cell)) {
      const Range part = overlap(overlap({at, most}, cell), wanted);
      all.push_back({part, part, false});
      continue;
    }
    const Range most_cells{cell.first, std::max<std::int64_t>(1, most / axis.cell) * axis.cell};
    Range cells = overlap(most_cells, axis.cover(wanted));
    if (!holds(cells)) cells.count = (held.end() - cells.first) / axis.cell * axis.cell;
    all.push_back({cells, overlap(cells, wanted), true});
  }
  return all;
}

// Visits the cuts of one piece that give `wanted`, and says of each whether it has whole cells.
void cut_grid(const Grid& grid, const Box& held, const Box& wanted, std::int64_t most_bytes,
              const std::function<void(Stretch rows, Stretch columns)>& visit) {
  const std::int64_t area = grid.rows.cell * grid.columns.cell;
  const bool takes_whole = !grid.is_single && area <= kMostCellElements;
  const std::int64_t most_columns =
      takes_whole ? std::max<std::int64_t>(1, most_bytes / (area + 4)) * grid.columns.cell
                  : most_bytes;
  for (const Stretch& columns :
       stretches(grid.columns, columns_of(held), columns_of(wanted), most_columns, takes_whole)) {
    const std::int64_t step = takes_whole ? grid.rows.cell : 1;
    const std::int64_t floats =
        takes_whole ? 4 * divide_up(columns.read.count, grid.columns.cell) : 0;
    const std::int64_t steps = std::min(most_bytes / (step * columns.wanted.count + floats),
                                        kMaxCutElements / (step * columns.read.count));
    for (const Stretch& rows : stretches(grid.rows, rows_of(held), rows_of(wanted),
                                         std::max<std::int64_t>(1, steps) * step, takes_whole))
      visit(rows, columns);
  }
}

// Whether the two have the same matrix of a stack.
bool share_matrix(const Box& a, const Box& b) {
  for (std::size_t axis = 0; axis + 2 < a.size(); ++axis) {
    if (overlap(a[axis], b[axis]).count == 0) return false;
  }
  return true;
}

Box cover_of(const Need& need, const Grid& grid) {
  if (grid.is_single) return with_matrix(need.box, grid.rows.all, grid.columns.all);
  if (volume(need.box) == 0) return need.box;
  return with_matrix(need.box, grid.rows.cover(rows_of(need.box)),
                     grid.columns.cover(columns_of(need.box)));
}

void plan_grid(const Need& need, std::int64_t most_bytes, const TakeCut& take) {
  using enum Cut::Kind;
  const Grid grid = grid_of(need);
  const Box cover = cover_of(need, grid);
  if (volume(cover) == 0) return;
  const weights::Scheme scheme = need.scheme.value_or(weights::Scheme());
  for (const Tensor::Piece& piece : need.tensor->pieces) {
    const Box held = turned(piece.box, need.transposed);
    if (!share_matrix(held, need.box)) continue;
    const auto add = [&](Cut::Kind kind, Stretch rows, Stretch columns) {
      take(piece, {.kind = kind,
                   .dtype = need.to.dtype(),
                   .transposed = need.transposed,
                   .box = with_matrix(need.box, rows.read, columns.read),
                   .cell = {std::min(grid.rows.cell, rows.read.count),
                            std::min(grid.columns.cell, columns.read.count)},
                   .rows = rows.wanted,
                   .columns = columns.wanted,
                   .granularity = scheme.granularity,
                   .power_of_two = scheme.power_of_two});
    };
    cut_grid(grid, held, need.box, most_bytes, [&](Stretch rows, Stretch columns) {
      const Cut::Kind kind = rows.is_whole && columns.is_whole ? quantize : by_given;
      add(need.scheme ? kind : stored, rows, columns);
    });
    if (!need.scheme) continue;
    // Half, as they may be answered for two versions.
    cut_grid(grid, held, cover, most_bytes / 2, [&](Stretch rows, Stretch columns) {
      if (!rows.is_whole || !columns.is_whole) add(maxima, rows, columns);
    });
  }
}

}  // namespace

weights::Scales Need::make_grid() const {
  if (!has_cells()) return {};
  const Grid grid = grid_of(*this);
  const Box cover = cover_of(*this, grid);
  const std::int64_t across = divide_up(columns_of(cover).count, grid.columns.cell);
  return {{grid.rows.cell, grid.columns.cell},
          across,
          std::vector<float>(divide_up(rows_of(cover).count, grid.rows.cell) * across),
          rows_of(cover).first - rows.first,
          columns_of(cover).first};
}

void chop(const Box& box, std::int64_t most, std::size_t single,
          const std::function<void(const Box&)>& visit) {
  const std::int64_t elements = volume(box);
  if (elements == 0) return;
  const auto axis = static_cast<std::size_t>(
      std::ranges::find_if(box, [](Range range) { return range.count > 1; }) - box.begin());
  if (axis == box.size() || (axis >= single && elements <= most)) return visit(box);
  const Range all = box[axis];
  const std::int64_t step =
      axis < single ? 1 : std::max<std::int64_t>(1, most / (elements / all.count));
  Box part = box;
  for (std::int64_t at = all.first; at < all.end(); at += step) {
    part[axis] = overlap({at, step}, all);
    chop(part, most, single, visit);
  }
}

void plan_cuts(const Need& need, std::int64_t most_bytes, const TakeCut& take) {
  if (need.has_cells()) return plan_grid(need, most_bytes, take);
  const DType dtype = need.to.dtype();
  for (const Tensor::Piece& piece : need.tensor->pieces) {
    chop(overlap(turned(piece.box, need.transposed), need.box), most_bytes / element_bytes(dtype),
         need.transposed ? need.box.size() - 2 : 0, [&](const Box& box) {
           take(piece, {.dtype = dtype, .transposed = need.transposed, .box = box});
         });
  }
}

}  // namespace kvlane::feed
