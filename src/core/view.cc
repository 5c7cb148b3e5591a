#include "core/view.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace kvlane {
namespace {

// More than any address space, and far enough from 2^63 that sums of a few sizes are safe.
constexpr double kMaxBytes = 0x1p52;

}  // namespace

Result<View> View::of(const TensorView& tensor) {
  const std::size_t rank = tensor.shape.size();
  if (rank > kMaxRank) return invalid("the array has {} axes; the limit is {}", rank, kMaxRank);
  if (!tensor.strides.empty() && tensor.strides.size() != rank) {
    return invalid("the array has {} axes but {} strides", rank, tensor.strides.size());
  }

  View view{static_cast<std::byte*>(tensor.data), tensor.dtype, std::vector<Axis>(rank),
            tensor.read_only, tensor.device.kind == DeviceKind::cpu ? Device{} : tensor.device};
  const auto element = static_cast<double>(element_bytes(tensor.dtype));
  double dense_bytes = element;
  for (std::size_t i = rank; i-- > 0;) {
    const std::int64_t count = tensor.shape[i];
    if (count < 0) return invalid("axis {} has the negative length {}", i, count);
    double stride = dense_bytes;
    if (!tensor.strides.empty()) stride = static_cast<double>(tensor.strides[i]) * element;
    // Libraries put anything in the stride of an axis that is never stepped along.
    if (count <= 1) stride = 0;
    dense_bytes *= static_cast<double>(std::max<std::int64_t>(count, 1));
    if (std::max(dense_bytes, std::abs(stride) * static_cast<double>(count)) > kMaxBytes) {
      return invalid("axis {} makes the array larger than any memory", i);
    }
    view.axes[i] = {count, static_cast<std::int64_t>(stride)};
  }
  if (view.data == nullptr && !view.empty()) return invalid("the array's data pointer is null");
  return view;
}

View View::select(std::size_t axis, std::int64_t index) const {
  View selected = *this;
  selected.data += index * axes[axis].stride_bytes;
  selected.axes.erase(selected.axes.begin() + static_cast<std::ptrdiff_t>(axis));
  return selected;
}

Result<> View::check_writable() const {
  if (read_only) return invalid("the array is read-only");
  if (empty()) return {};
  std::vector<Axis> by_step = axes;
  std::ranges::sort(by_step, {}, [](const Axis& axis) { return std::abs(axis.stride_bytes); });
  std::int64_t spanned = element_bytes(dtype);
  for (const Axis& axis : by_step) {
    if (axis.count > 1 && std::abs(axis.stride_bytes) < spanned) {
      return invalid("the array's elements overlap, as in a broadcast view; it can't be written");
    }
    spanned += (axis.count - 1) * std::abs(axis.stride_bytes);
  }
  return {};
}

bool View::empty() const { return std::ranges::find(axes, 0, &Axis::count) != axes.end(); }

Extent View::extent() const {
  if (empty()) return {};
  Extent extent = Extent::of(data, element_bytes(dtype));
  for (const Axis& axis : axes) {
    (axis.stride_bytes < 0 ? extent.begin : extent.end) += (axis.count - 1) * axis.stride_bytes;
  }
  return extent;
}

std::string View::shape() const {
  std::string text;
  for (const Axis& axis : axes) text += fmt::format("{}{}", text.empty() ? "" : ", ", axis.count);
  return fmt::format("[{}]", text);
}

}  // namespace kvlane
