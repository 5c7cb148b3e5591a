#include "feed/array.h"

#include "core/error.h"
#include "core/text.h"
#include "device/work.h"
#include "kernels/copy.h"
#include "kernels/marlin.h"

namespace kvlane::feed {

Result<Array> Array::of(const std::string& name, const TensorView& tensor) {
  Array array;
  KVLANE_ASSIGN(array.source_, weights::Source::in_memory(name, tensor));
  array.source_ = array.source_.renamed({});  // Or each narrowing would copy the name.
  array.axes_ = tensor.shape.size();
  return array;
}

Result<Array> Array::of(const weights::StoredMember& member, Device device, DType dtype) {
  const weights::ShardModule& module = member.module();
  const weights::Layout& layout = module.layout;
  TensorView view{member.matrix(), dtype, device,
                  Shape{member.member().held.count, module.held_columns.count}, Shape{0, 0}};
  if (!layout.marlin) {
    view.data = member.matrix() + member.first_row() * layout.columns * element_bytes(dtype);
    view.strides = {layout.columns, 1};
  }
  KVLANE_ASSIGN(Array array, of(module.name, view));
  array.marlin_rows_ = layout.marlin ? layout.rows : 0;
  array.first_row_ = member.first_row();
  return array;
}

Array Array::narrow(const Box& box) const {
  Array part = *this;
  for (std::size_t axis = 0; axis < axes_; ++axis)
    part.source_ = part.source_.narrow(axis, box[box.size() - axes_ + axis]);
  if (is_marlin()) {
    part.first_row_ += rows_of(box).first;
    part.first_column_ += columns_of(box).first;
  }
  return part;
}

Array Array::transposed() const {
  Array matrix = *this;
  for (; matrix.axes_ > 2; --matrix.axes_) matrix.source_ = matrix.source_.select(0);
  matrix.source_ = matrix.source_.transposed();
  return matrix;
}

Rows Array::rows(std::int64_t row_bytes) const {
  if (is_marlin()) return {};
  const Walk walk = source_.walk();
  const Tile& tile = walk.tile;
  if (tile.depth == 0) return {walk.base, tile.bytes / row_bytes, row_bytes};
  if (tile.depth > 1 || tile.run_bytes != row_bytes) return {};
  return {walk.base, tile.loops[0].count, tile.loops[0].stride_bytes};
}

Result<> Array::copy(Direction direction, std::byte* dense) const {
  const Walk walk = source_.walk();
  if (is_marlin()) {
    const marlin::Rows rows{first_row_, source_.length(0), source_.length(1), marlin_rows_,
                            first_column_};
    if (direction == Direction::gather) {
      marlin::unpack(walk.base, rows, dense);
    } else {
      marlin::pack(dense, rows.columns, rows, walk.base);
    }
    return {};
  }
  if (direction == Direction::gather) return source_.read(dense);
  // A model is far larger than the caches.
  copy_dense(direction, {&walk, 1}, 0, {dense, static_cast<std::size_t>(bytes())},
             Stores::non_temporal);
  return {};
}

Result<> Array::queue(Work& work, Direction direction, std::byte* dense) const {
  const Walk walk = source_.walk();
  const bool gathers = direction == Direction::gather;
  if (is_marlin()) {
    return work.launch(cuda::Repack{dense, walk.base, first_row_, first_column_, marlin_rows_,
                                    static_cast<std::uint32_t>(source_.length(0)),
                                    cuda::Divisor(source_.length(1)), gathers});
  }
  if (walk.tile.depth == 0)
    return gathers ? work.copy(dense, walk.base, bytes()) : work.copy(walk.base, dense, bytes());
  cuda::Moves moves;
  moves.copy_dense(direction, {&walk, 1}, 0, {dense, static_cast<std::size_t>(bytes())});
  return work.run(moves);
}

}  // namespace kvlane::feed
