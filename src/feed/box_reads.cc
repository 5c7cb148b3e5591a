#include "feed/box_reads.h"

#include <algorithm>

#include "core/error.h"
#include "core/float_format.h"
#include "core/text.h"
#include "device/after.h"
#include "weights/plan/model.h"

namespace kvlane::feed {
namespace {

Result<Box> find_box(const BoxRead& read, const Tensor& tensor) {
  if (read.transposed && tensor.shape.size() < 2) return invalid("only a matrix can be transposed");
  const Shape shape = turned(tensor.shape, read.transposed);
  Box box = whole(read.out.shape);
  bool fits = box.size() == shape.size() && read.offset.size() == shape.size();
  for (std::size_t axis = 0; fits && axis < box.size(); ++axis) {
    box[axis].first = read.offset[axis];
    fits = box[axis].first >= 0 && box[axis].first <= shape[axis] - box[axis].count;
  }
  if (fits) return box;
  return fail(ErrorKind::mismatch, "it has shape {}, which has no box of shape {} at offset {}",
              weights::format_shape(shape), weights::format_shape(read.out.shape),
              weights::format_shape(read.offset));
}

Result<> add_scheme(const BoxRead& read, Need& need) {
  const auto* const named = std::ranges::find(weights::kGranularityNames, read.granularity);
  if (named == weights::kGranularityNames.end())
    return invalid("{} is no granularity", quote(read.granularity));
  KVLANE_TRY(check_range("a block's rows", read.block.first, 1, weights::kMaxSide));
  KVLANE_TRY(check_range("a block's columns", read.block.second, 1, weights::kMaxSide));
  const DType dtype = need.to.dtype();
  if (!is_wide(need.tensor->dtype) || !can_convert(DType::float8_e4m3fn, dtype)) {
    return fail(ErrorKind::mismatch, "{} can't be quantized to {}", name(need.tensor->dtype),
                name(dtype));
  }
  const Box& box = need.box;
  if (box.size() < 2 ||
      !std::all_of(box.begin(), box.end() - 2, [](Range range) { return range.count == 1; }))
    return invalid("the box {} doesn't lie in one matrix", format_box(box));
  const Shape shape = turned(need.tensor->shape, need.transposed);
  KVLANE_TRY(check_range("its columns", shape.back(), 1, weights::kMaxSide));
  const auto [first, count] = read.rows.value_or(std::pair(0, shape.end()[-2]));
  KVLANE_TRY(check_range("the matrix's first row", first, 0, rows_of(box).first));
  KVLANE_TRY(check_range("the matrix's rows", count,
                         std::max<std::int64_t>(1, rows_of(box).end() - first),
                         std::min(weights::kMaxSide, shape.end()[-2] - first)));
  need.rows = {first, count};
  need.scheme = {
      .granularity = static_cast<Granularity>(named - weights::kGranularityNames.begin()),
      .block = {read.block.first, read.block.second},
      .power_of_two = read.power_of_two};
  return {};
}

Result<> add_scales(const TensorView& tensor, Need& need) {
  KVLANE_ASSIGN(const View view, View::of(tensor));
  KVLANE_TRY(view.check_writable());
  const weights::Scales grid = need.make_grid();
  const std::int64_t cells = std::ssize(grid.values);
  if (view.dtype != DType::float32 || view.device != Device() ||
      Tile::of(view.axes, sizeof(float)).depth != 0 ||
      weights::count_elements(tensor.shape) != cells) {
    return invalid("its scales need {} dense float32 on the host, and not {} {} on {}", cells,
                   name(view.dtype), view.shape(), name(view.device));
  }
  need.done = [to = view.data](const weights::Scales& scales) {
    std::ranges::copy(std::as_bytes(std::span(scales.values)), to);
    return Result<>();
  };
  return {};
}

Result<Need> make_need(const Catalog& catalog, const BoxRead& read) {
  const Tensor* tensor = catalog.find(read.name);
  if (tensor == nullptr) return fail(ErrorKind::mismatch, "no offer holds it");
  if (tensor->scales)
    return fail(ErrorKind::unsupported, "it is of a shard, which only another shard can pull");
  KVLANE_ASSIGN(const View out, View::of(read.out));
  KVLANE_TRY(out.check_writable());
  Need need{.tensor = tensor,
            .transposed = read.transposed,
            .is_previous = read.is_previous && catalog.preface().previous};
  KVLANE_ASSIGN(need.box, find_box(read, *tensor));
  KVLANE_ASSIGN(need.to, Array::of(read.name, read.out));
  if (!read.granularity.empty()) {
    KVLANE_TRY(add_scheme(read, need));
  } else if (!can_convert(tensor->dtype, out.dtype)) {
    return fail(ErrorKind::mismatch, "it is {}, which can't be written as {} unconverted",
                name(tensor->dtype), name(out.dtype));
  }
  if (read.scales) KVLANE_TRY(add_scales(*read.scales, need));
  return need;
}

bool has_one_scale(const Need& need) {
  return need.scheme && need.scheme->granularity == Granularity::tensor;
}

}  // namespace

Result<> read_boxes(Reader& reader, std::span<const BoxRead> boxes, const After& after) {
  std::vector<std::vector<Need>> groups;
  Gpu* gpu = nullptr;
  for (const BoxRead& read : boxes) {
    KVLANE_ASSIGN(Need need, within(quote(read.name), make_need(reader.catalog(), read)));
    if (Gpu* own = need.to.gpu()) {
      if (gpu != nullptr && gpu != own) return invalid("the boxes are on several GPUs");
      gpu = own;
    }
    if (!read.shares_scale) {
      groups.emplace_back();
    } else if (groups.empty() || !has_one_scale(need) || !has_one_scale(groups.back().back())) {
      return invalid("{}: only boxes with a scale per tensor can share it", quote(read.name));
    }
    groups.back().push_back(std::move(need));
  }
  KVLANE_TRY(wait_for(gpu, after));
  for (std::vector<Need>& group : groups) KVLANE_TRY(reader.add(std::move(group)));
  return reader.finish();
}

}  // namespace kvlane::feed
