#include "weights/source.h"

#include <cmath>
#include <functional>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/error.h"
#include "core/float_format.h"
#include "core/text.h"
#include "kernels/convert.h"
#include "kernels/copy.h"

namespace kvlane::weights {

std::int64_t count_elements(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

std::string format_shape(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

Result<Source> Source::in_memory(std::string name, const TensorView& tensor) {
  Source source;
  source.name_ = std::move(name);
  KVLANE_ASSIGN(View view, within(source.label(), View::of(tensor)));
  source.dtype_ = view.dtype;
  source.axes_ = std::move(view.axes);
  source.memory_ = view.data;
  return source;
}

Source Source::in_file(std::string name, std::shared_ptr<const File> file, std::int64_t offset,
                       DType dtype, const Shape& shape, std::string foreign_dtype) {
  Source source;
  source.name_ = std::move(name);
  source.dtype_ = dtype;
  source.foreign_dtype_ = std::move(foreign_dtype);
  source.offset_ = offset;
  source.file_ = std::move(file);
  source.make_dense(shape);
  return source;
}

void Source::make_dense(const Shape& shape) {
  axes_.resize(shape.size());
  std::int64_t stride = element_bytes(dtype_);
  for (std::size_t i = shape.size(); i-- > 0; stride *= shape[i]) axes_[i] = {shape[i], stride};
}

std::string Source::label() const {
  return file_ ? fmt::format("{}: {}", file_->label(), quote(name_)) : quote(name_);
}

std::string_view Source::dtype_name() const {
  return foreign_dtype_.empty() ? kvlane::name(dtype_) : foreign_dtype_;
}

Shape Source::shape() const {
  Shape shape;
  for (const Axis& axis : axes_) shape.push_back(axis.count);
  return shape;
}

std::int64_t Source::bytes() const { return count_elements(shape()) * element_bytes(dtype_); }

Source Source::narrow(std::size_t axis, Range range) const {
  KVLANE_ASSERT(range.count == 0 || (range.first >= 0 && range.end() <= length(axis)));
  Source narrowed = *this;
  narrowed.offset_ += range.first * axes_[axis].stride_bytes;
  narrowed.axes_[axis].count = range.count;
  return narrowed;
}

Source Source::select(std::int64_t index) const {
  Source selected = narrow(0, {index, 1});
  selected.axes_.erase(selected.axes_.begin());
  return selected;
}

Result<Source> Source::keep() const {
  if (file_ || bytes() == 0) return *this;
  KVLANE_ASSIGN(HostBuffer buffer, HostBuffer::allocate(bytes()));
  Source kept = *this;
  kept.memory_ = buffer.bytes().data();
  kept.kept_ = std::make_shared<HostBuffer>(std::move(buffer));
  kept.offset_ = 0;
  kept.make_dense(shape());
  KVLANE_TRY(read(kept.memory_));
  return kept;
}

Result<> Source::read(std::byte* dense) const {
  if (bytes() == 0) return {};
  const Tile tile = Tile::of(axes_, element_bytes(dtype_));
  if (!file_) {
    const Walk to = Walk::flat({dense, static_cast<std::size_t>(tile.bytes)});
    Walk from = to;
    from.base = memory_ + offset_;
    from.tile = tile;
    copy({&from, 1}, {&to, 1}, 0, tile.bytes, Stores::cached);
    return {};
  }
  KVLANE_ASSERT(tile.depth <= 1);
  const auto run = static_cast<std::size_t>(tile.run_bytes);
  for (std::int64_t i = 0; i < tile.bytes / tile.run_bytes; ++i) {
    KVLANE_TRY(file_->read(offset_ + i * tile.loops[0].stride_bytes, {dense + i * run, run}));
  }
  return {};
}

Result<std::vector<float>> Source::read_floats() const {
  const bool exponents = dtype_ == DType::uint8 || dtype_ == DType::float8_e8m0fnu;
  if (!exponents && !is_wide(dtype_)) {
    return fail(ErrorKind::unsupported,
                "{} is {}; a scale must be float32, float16, bfloat16 or e8m0", label(),
                dtype_name());
  }
  std::vector<std::byte> raw(bytes());
  KVLANE_TRY(read(raw.data()));
  std::vector<float> values(count_elements(shape()));
  if (exponents) {
    for (std::size_t i = 0; i < raw.size(); ++i) {
      values[i] = e8m0_value(static_cast<std::uint8_t>(raw[i]));
    }
    return values;
  }
  // Conversion would clamp an infinity.
  if (!std::isfinite(amax(raw.data(), dtype_, std::ssize(values)))) {
    return fail(ErrorKind::corrupt, "{} holds a scale that is not finite", label());
  }
  convert(raw.data(), dtype_, values.data(), DType::float32, std::ssize(values));
  return values;
}

}  // namespace kvlane::weights
