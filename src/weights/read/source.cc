#include "weights/read/source.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/error.h"
#include "core/float_format.h"
#include "core/text.h"
#include "core/thread_pool.h"
#include "device/work.h"
#include "kernels/convert.h"
#include "kernels/copy.h"

namespace kvlane::weights {
namespace {

// From dense `rows` by `columns`, to rows that are `stride` elements apart.
template <std::int64_t kBytes>
void transpose(const std::byte* from, std::int64_t rows, std::int64_t columns, std::byte* to,
               std::int64_t stride) {
  for (std::int64_t column = 0; column < columns; ++column) {
    for (std::int64_t row = 0; row < rows; ++row) {
      std::memcpy(to + (column * stride + row) * kBytes, from + (row * columns + column) * kBytes,
                  kBytes);
    }
  }
}

}  // namespace

std::int64_t count_elements(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

std::string format_shape(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

Result<Source> Source::in_memory(std::string name, const TensorView& tensor) {
  Source source;
  source.name_ = std::move(name);
  KVLANE_ASSIGN(View view, within(source.label(), View::of(tensor)));
  KVLANE_ASSIGN(source.gpu_, within(source.label(), Gpu::open(view.device)));
  if (source.gpu_ != nullptr) KVLANE_TRY(within(source.label(), source.gpu_->check_holds(view)));
  source.dtype_ = view.dtype;
  source.extent_ = view.extent();
  source.axes_ = std::move(view.axes);
  source.memory_ = view.data;
  return source;
}

Source Source::in_file(std::string name, std::shared_ptr<const File> file, std::int64_t offset,
                       DType dtype, const Shape& shape, Foreign foreign) {
  Source source;
  source.name_ = std::move(name);
  source.dtype_ = dtype;
  source.foreign_ = foreign;
  source.offset_ = offset;
  source.file_ = std::move(file);
  source.make_dense(shape);
  return source;
}

std::int64_t Source::element_size() const {
  return foreign_.dtype.empty() ? element_bytes(dtype_) : foreign_.bits / 8;
}

void Source::make_dense(const Shape& shape) {
  axes_.resize(shape.size());
  std::int64_t stride = element_size();
  for (std::size_t i = shape.size(); i-- > 0; stride *= shape[i]) axes_[i] = {shape[i], stride};
}

std::string Source::label() const {
  return file_ ? fmt::format("{}: {}", file_->label(), quote(name_)) : quote(name_);
}

std::string_view Source::dtype_name() const {
  return foreign_.dtype.empty() ? kvlane::name(dtype_) : foreign_.dtype;
}

Shape Source::shape() const {
  Shape shape;
  for (const Axis& axis : axes_) shape.push_back(axis.count);
  return shape;
}

std::int64_t Source::bytes() const { return count_elements(shape()) * element_bytes(dtype_); }

bool Source::holds_integers() const { return dtype_name() == "int32" || dtype_name() == "I64"; }

bool Source::is_transposed() const {
  return axes_.size() == 2 && axes_[0].stride_bytes == element_size() &&
         axes_[1].stride_bytes > element_size();
}

bool Source::overlaps(const Extent& memory) const {
  return extent_.begin < memory.end && memory.begin < extent_.end;
}

Source Source::renamed(std::string name) const {
  Source other = *this;
  other.name_ = std::move(name);
  return other;
}

Source Source::owning(std::shared_ptr<const void> memory) const {
  Source other = *this;
  other.kept_ = std::move(memory);
  return other;
}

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

Source Source::transposed() const {
  Source other = *this;
  std::swap(other.axes_[0], other.axes_[1]);
  return other;
}

Source Source::reshaped(const Shape& shape) const {
  Source other = *this;
  other.make_dense(shape);
  return other;
}

Source Source::as_bytes() const {
  Source raw = *this;
  raw.dtype_ = DType::uint8;
  raw.foreign_ = {};
  return raw.reshaped({form().bytes()});
}

Walk Source::walk() const {
  Walk walk = Walk::flat({memory_ + offset_, 0});
  walk.tile = Tile::of(axes_, element_bytes(dtype_));
  return walk;
}

Result<Source> Source::keep() const {
  if (file_ || bytes() == 0) return *this;
  KVLANE_ASSIGN(HostBuffer buffer, HostBuffer::allocate(bytes()));
  Source kept = *this;
  kept.memory_ = buffer.bytes().data();
  kept.kept_ = std::make_shared<HostBuffer>(std::move(buffer));
  kept.gpu_ = nullptr;
  kept.offset_ = 0;
  kept.make_dense(shape());
  KVLANE_TRY(read(kept.memory_));
  return kept;
}

Result<> Source::download(std::byte* dense) const {
  KVLANE_ASSIGN(const auto stream, gpu_->make_stream());
  const std::int64_t rows = axes_.empty() ? 1 : length(0);
  const std::int64_t row_bytes = bytes() / rows;
  KVLANE_TRY(check_range(label() + ": on a GPU, the bytes in one row", row_bytes, 0,
                         cuda::kMaxBlockBytes));
  std::vector<Walk> from;
  for (std::int64_t row = 0, step = cuda::kMaxBlockBytes / row_bytes; row < rows; row += step)
    from.push_back(axes_.empty() ? walk() : narrow(0, {row, std::min(step, rows - row)}).walk());
  const Walk to = Walk::flat({dense, static_cast<std::size_t>(bytes())});
  return copy_through_scratch(*gpu_, *stream, Direction::gather, from, {&to, 1}, bytes(), 1);
}

Result<> Source::read_in_parallel(std::byte* dense, int threads, const Check& check) const {
  constexpr std::int64_t kLeastStretch = 256 << 10;
  const std::int64_t rows = length(0);
  const auto stretches = std::min<std::int64_t>(threads, divide_up(bytes(), kLeastStretch));
  std::vector<Result<>> results(stretches);
  parallel_for(stretches, threads, [&](std::int64_t i) {
    const std::int64_t first = rows * i / stretches;
    const Source stretch = narrow(0, {first, rows * (i + 1) / stretches - first});
    std::byte* place = dense + first * (bytes() / rows);
    results[i] = stretch.read(place);
    if (results[i] && check) results[i] = check(place, count_elements(stretch.shape()));
  });
  for (const Result<>& result : results) KVLANE_TRY(result);
  return {};
}

// In strips of columns, each of which fills a cache line or more of every row.
Result<> Source::read_transposed(std::byte* dense) const {
  constexpr std::int64_t kStripColumns = 64;
  const std::int64_t rows = length(0);
  const std::int64_t columns = length(1);
  const std::int64_t element = element_size();
  std::vector<std::byte> strip(std::min(kStripColumns, columns) * rows * element);
  const auto turn = element == 1 ? transpose<1> : element == 2 ? transpose<2> : transpose<4>;
  for (std::int64_t first = 0; first < columns; first += kStripColumns) {
    const std::int64_t count = std::min(kStripColumns, columns - first);
    KVLANE_TRY(transposed().narrow(0, {first, count}).read(strip.data()));
    turn(strip.data(), count, rows, dense + first * element, columns);
  }
  return {};
}

Result<> Source::read(std::byte* dense) const {
  if (bytes() == 0) return {};
  if (gpu_ != nullptr) return download(dense);
  if (is_transposed()) return read_transposed(dense);
  const Tile tile = Tile::of(axes_, element_bytes(dtype_));
  if (!file_) {
    const Walk to = Walk::flat({dense, static_cast<std::size_t>(tile.bytes)});
    const Walk from = walk();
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

Result<std::vector<std::int32_t>> Source::read_integers() const {
  std::vector<std::int32_t> values(count_elements(shape()));
  if (foreign_.dtype.empty()) {
    KVLANE_TRY(read(reinterpret_cast<std::byte*>(values.data())));
    return values;
  }
  std::vector<std::int64_t> longs(values.size());
  KVLANE_TRY(as_bytes().read(reinterpret_cast<std::byte*>(longs.data())));
  for (std::size_t i = 0; i < longs.size(); ++i) {
    if (!std::in_range<std::int32_t>(longs[i]))
      return fail(ErrorKind::mismatch, "{} holds {}, which is no int32", label(), longs[i]);
    values[i] = static_cast<std::int32_t>(longs[i]);
  }
  return values;
}

Result<bool> Source::is_zero() const {
  std::vector<std::byte> raw(form().bytes());
  KVLANE_TRY((file_ ? as_bytes() : *this).read(raw.data()));
  if (float_format(dtype_)) return amax(raw.data(), dtype_, count_elements(shape())) == 0;
  return std::ranges::count(raw, std::byte{0}) == std::ssize(raw);
}

}  // namespace kvlane::weights
