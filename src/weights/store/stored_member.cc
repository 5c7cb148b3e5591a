#include "weights/store/stored_member.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/error.h"
#include "core/numbers.h"
#include "kernels/convert.h"
#include "kernels/cuda/weights.h"
#include "kernels/marlin.h"
#include "kernels/product.h"

namespace kvlane::weights {

StoredMember::StoredMember(const Storage& storage, const ShardModule& module, std::int64_t expert,
                           std::int64_t member)
    : module_(&module), member_(member), first_row_(module.layout.first_rows[member]) {
  const Layout& layout = module.layout;
  const auto locate = [&](std::optional<TensorId> tensor, std::int64_t elements, DType dtype) {
    const std::int64_t offset =
        (expert - module.held_experts.first) * elements * element_bytes(dtype);
    return tensor ? storage.data(*tensor) + offset : nullptr;
  };
  weight_ = locate(module.weight, layout.rows * layout.columns, layout.dtype);
  scale_ = locate(module.scale, layout.grid_rows * layout.grid_columns, layout.scale_dtype);
  vector_ = locate(module.vector, layout.rows, layout.vector_dtype);
}

DType StoredMember::dtype() const {
  return module_->format.scheme ? DType::float8_e4m3fn : module_->layout.dtype;
}

Source StoredMember::slice_of(const Source& whole) const {
  return whole.narrow(0, member().held).narrow(1, module_->held_columns);
}

std::byte* StoredMember::place_of(std::int64_t row) const {
  const Layout& layout = module_->layout;
  if (layout.marlin || layout.dtype != dtype()) return nullptr;
  return weight_ + (first_row_ + row) * layout.columns * element_bytes(layout.dtype);
}

void StoredMember::put_rows(Range rows, const std::byte* from, std::int64_t stride_bytes) const {
  const Layout& layout = module_->layout;
  const std::int64_t columns = module_->held_columns.count;
  if (layout.marlin) {
    marlin::pack(from, stride_bytes, {first_row_ + rows.first, rows.count, columns, layout.rows},
                 weight_);
    return;
  }
  const std::int64_t row_bytes = columns * element_bytes(layout.dtype);
  std::byte* to = weight_ + (first_row_ + rows.first) * row_bytes;
  for (std::int64_t i = 0; i < rows.count; ++i, from += stride_bytes, to += row_bytes) {
    if (layout.dtype == DType::float8_e4m3fnuz) {
      halve_to_fnuz(from, to, columns);
    } else {
      std::memcpy(to, from, row_bytes);
    }
  }
}

cuda::Destination StoredMember::destination_of(std::int64_t row) const {
  const Layout& layout = module_->layout;
  return {weight_, first_row_ + row, layout.marlin ? layout.rows : 0, *float_format(dtype()),
          layout.dtype == DType::float8_e4m3fnuz};
}

void StoredMember::put_scales(const Scales& scales) const {
  const Layout& layout = module_->layout;
  const Range columns = module_->held_columns;
  const std::int64_t grid_rows = divide_up(member().held.count, layout.block.rows);
  const std::int64_t grid_columns = divide_up(columns.count, layout.block.columns);
  // MXFP8 has too many scales to divide for each.
  std::vector<std::int64_t> offsets(grid_columns);
  for (std::int64_t j = 0; j < grid_columns; ++j)
    offsets[j] = scales.cell_in_row(columns.first + j * layout.block.columns);
  std::vector<float> values;
  values.reserve(grid_rows * grid_columns);
  for (std::int64_t i = 0; i < grid_rows; ++i) {
    const float* row = scales.row_of(member().held.first + i * layout.block.rows);
    for (const std::int64_t offset : offsets) values.push_back(row[offset]);
  }
  // Rounded first and multiplied after, as vLLM does it.
  const DType dtype = layout.scale_dtype;
  const std::int64_t bytes = element_bytes(dtype);
  std::vector<std::byte> stored(values.size() * bytes);
  convert(values.data(), DType::float32, stored.data(), dtype, std::ssize(values));
  convert(stored.data(), dtype, stored.data(), dtype, std::ssize(values),
          {.multiplier = layout.scale_factor});
  const std::int64_t first = first_row_ / layout.block.rows;
  if (!layout.marlin) {
    std::ranges::copy(stored, scale_ + layout.scale_index(first, 0) * bytes);
    return;
  }
  const std::byte* next = stored.data();
  for (std::int64_t i = 0; i < grid_rows; ++i) {
    for (std::int64_t j = 0; j < grid_columns; ++j, next += bytes) {
      std::memcpy(scale_ + layout.scale_index(first + i, j) * bytes, next, bytes);
    }
  }
}

std::byte* StoredMember::place_of_vector(std::int64_t row) const {
  const Layout& layout = module_->layout;
  return vector_ + layout.vector_index(first_row_ + row) * count_elements(module_->tail) *
                       element_bytes(layout.vector_dtype);
}

void StoredMember::put_vector(Range rows, const std::byte* from) const {
  const std::int64_t bytes =
      count_elements(module_->tail) * element_bytes(module_->layout.vector_dtype);
  for (std::int64_t row = rows.first; row < rows.end(); ++row, from += bytes)
    std::memcpy(place_of_vector(row), from, bytes);
}

void StoredMember::multiply(Range rows, const float* x, std::int64_t tokens, float* out) const {
  const Layout& layout = module_->layout;
  const std::int64_t first = first_row_ + rows.first;
  Matrix matrix{weight_, layout.dtype, layout.rows, module_->held_columns.count};
  if (scale_ != nullptr) {
    matrix.scales = reinterpret_cast<const float*>(scale_);
    matrix.block_rows = layout.block.rows;
    matrix.block_columns = layout.block.columns;
  }
  if (!layout.marlin) return multiply_rows(matrix, first, rows.count, x, tokens, out);

  std::vector<std::byte> codes(rows.count * matrix.columns);
  std::vector<float> scales;
  for (std::int64_t row = first; row < first + rows.count; ++row) {
    marlin::unpack(weight_, {row, 1, matrix.columns, layout.rows},
                   &codes[(row - first) * matrix.columns]);
    for (std::int64_t column = 0; column < matrix.columns; column += layout.block.columns)
      scales.push_back(get_scale(row - first_row_, column));
  }
  matrix.data = codes.data();
  matrix.scales = scales.data();
  matrix.block_rows = 1;
  multiply_rows(matrix, 0, rows.count, x, tokens, out);
}

float StoredMember::get_scale(std::int64_t row, std::int64_t column) const {
  const Layout& layout = module_->layout;
  const std::int64_t index =
      layout.scale_index((first_row_ + row) / layout.block.rows, column / layout.block.columns);
  float scale = 0;
  if (layout.scale_dtype == DType::float32) {
    std::memcpy(&scale, scale_ + index * sizeof scale, sizeof scale);
  } else {
    convert(scale_ + index * element_bytes(layout.scale_dtype), layout.scale_dtype, &scale,
            DType::float32, 1);
  }
  return scale / layout.scale_factor;
}

float StoredMember::get_bias(std::int64_t row) const {
  float bias = 0;
  convert(place_of_vector(row), module_->layout.vector_dtype, &bias, DType::float32, 1);
  return bias;
}

Result<> check_storable(const Scales& scales, const ShardModule& module, const Source& source) {
  // From here on, a scale rounds to the limit.
  constexpr float kTooLarge = marlin::kScaleLimit - 0.5F;
  const float largest = scales.values.empty() ? 0 : std::ranges::max(scales.values);
  if (!module.layout.marlin || largest < kTooLarge) return {};
  return fail(ErrorKind::unsupported,
              "{} has the scale {}, and Marlin's overflow at {}; use the plain layout",
              source.label(), largest, marlin::kScaleLimit);
}

}  // namespace kvlane::weights
