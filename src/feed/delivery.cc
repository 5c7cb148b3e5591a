#include "feed/delivery.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/float_format.h"
#include "feed/changes.h"
#include "weights/load/bands.h"

namespace kvlane::feed {
namespace {

// Of the largest of a cut's floats.
Result<> check_largest(const Need& need, Cut::Kind kind, float largest) {
  const DType dtype = need.to.dtype();
  const bool must_fit = kind == Cut::Kind::convert && is_wide(dtype);
  if (!need.checked ||
      (std::isfinite(largest) && (!must_fit || largest <= float_format(dtype)->max())))
    return {};
  const Tensor& tensor = *need.tensor;
  return weights::check_fits(weights::Source::of_form({tensor.name, tensor.dtype, tensor.shape}),
                             largest, must_fit ? dtype : DType::float32);
}

}  // namespace

std::int64_t Filling::first_cell(const Box& box) const {
  return (rows_of(box).first - need.rows.first - grid.first_row) / grid.block.rows *
             grid.grid_columns +
         grid.cell_in_row(columns_of(box).first);
}

void Delivery::append(Order order, Question& question) {
  Cut own = std::move(order.cut);
  if (own.kind == Cut::Kind::by_given) {
    Findings& findings = *order.filling->findings;
    const std::scoped_lock lock(findings.mutex);
    for (const std::vector<float>* cells : {&findings.cells, &findings.previous_cells}) {
      for (std::int64_t down = 0; down < own.cells_down(); ++down) {
        const auto row = cells->begin() + order.cell + down * order.filling->grid.grid_columns;
        own.given.insert(own.given.end(), row, row + own.cells_across());
      }
      if (!own.compares()) break;
    }
  }
  question.push_back(own.slice);
  own.write(question);
  own.given = {};
  Gpu* gpu = own.has_values() ? order.filling->need.to.gpu() : nullptr;
  orders_.push_back(std::move(order));
  outcomes_.emplace_back();
  add(std::move(own), gpu);
}

Gpu* Delivery::gpu_of(std::size_t index) const {
  return cut(index).has_values() ? orders_[index].filling->need.to.gpu() : nullptr;
}

Array Delivery::begin_writing(std::size_t index) const {
  const Need& need = orders_[index].filling->need;
  if (need.checked) *written_ = true;
  return need.to.narrow(orders_[index].to);
}

Result<> Delivery::take_floats(std::size_t index, const std::byte* answer) const {
  const Cut& own = cut(index);
  const Order& order = orders_[index];
  Findings& findings = *order.filling->findings;
  const std::byte* floats = answer + own.floats_at();
  if (own.kind == Cut::Kind::by_given) return {};
  if (own.kind == Cut::Kind::digest) {
    std::memcpy(&findings.digests[order.cell], floats, sizeof(Checksum));
    return {};
  }
  const std::int64_t count = own.float_bytes() / element_bytes(DType::float32);
  KVLANE_TRY(check_largest(order.filling->need, own.kind, amax(floats, DType::float32, count)));
  if (!own.has_cells()) return {};
  const std::int64_t across = own.cells_across();
  const std::int64_t rows = own.cells_down();
  const std::scoped_lock lock(findings.mutex);
  for (std::int64_t row = 0; row < count / across; ++row) {
    std::vector<float>& cells = row < rows ? findings.cells : findings.previous_cells;
    for (float& cell : std::span(cells).subspan(
             order.cell + row % rows * order.filling->grid.grid_columns, across)) {
      float found = 0;
      std::memcpy(&found, std::exchange(floats, floats + sizeof found), sizeof found);
      cell = std::max(cell, found);
    }
  }
  return {};
}

void Delivery::note_changes(std::size_t index, const std::byte* answer, Checksum found) const {
  const ChangeSummary summary = summary_of(cut(index), answer);
  outcomes_[index] = {summary.count,
                      std::cmp_less_equal(summary.count, cut(index).room) && found == summary.sum};
}

// A list that has overflowed is asked for once more at its true length, if that saves anything.
Delivery::Changes Delivery::review() const {
  Changes changes;
  for (std::size_t index = 0; index < orders_.size(); ++index) {
    const Cut& own = cut(index);
    if (!own.lists_changes()) continue;
    const auto [count, is_new] = outcomes_[index];
    changes.compared_bytes += own.value_bytes();
    changes.changed_bytes += is_new || count > own.room ? count : own.value_bytes();
    if (is_new) continue;
    Order& again = changes.again.emplace_back(orders_[index]);
    again.cut = own;
    again.cut.room = count > own.room && !again.is_repeated ? room_for(own, count) : 0;
    again.is_repeated = true;
  }
  return changes;
}

Result<> Delivery::move_on_host(std::size_t index, std::byte* answer) const {
  KVLANE_TRY(take_floats(index, answer));
  if (!cut(index).has_values()) return {};
  if (!cut(index).compares()) return begin_writing(index).copy(Direction::scatter, answer);
  KVLANE_ASSIGN(const Checksum found, apply_on_host(cut(index), answer, begin_writing(index)));
  note_changes(index, answer, found);
  return {};
}

Result<> Delivery::queue(std::size_t index, Work& work, Scratch answer, Scratch spare) const {
  const Cut& own = cut(index);
  std::int64_t for_cpu = 0;
  if (gpu_of(index) != nullptr) {
    const Array to = begin_writing(index);
    KVLANE_TRY(own.compares() ? apply_on_gpu(own, work, answer, spare, to)
                              : to.queue(work, Direction::scatter, answer.device));
    for_cpu = own.floats_at();
  }
  if (for_cpu == own.bytes()) return {};
  return work.copy(answer.host + for_cpu, answer.device + for_cpu, own.bytes() - for_cpu);
}

Result<> Delivery::land(std::size_t index, std::byte* on_host) const {
  if (gpu_of(index) == nullptr) return move_on_host(index, on_host);
  if (cut(index).compares()) note_changes(index, on_host, *reinterpret_cast<Checksum*>(on_host));
  return take_floats(index, on_host);
}

}  // namespace kvlane::feed
