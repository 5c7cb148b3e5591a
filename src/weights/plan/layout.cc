#include "weights/plan/layout.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/numbers.h"
#include "kernels/marlin.h"

namespace kvlane::weights {
namespace {

constexpr int kLeastMarlinCapability = 75;
constexpr int kLeastFp8Capability = 89;
// Marlin needs rows and columns in multiples of the one, and either of them in those of the other.
constexpr std::int64_t kNarrow = 64;
constexpr std::int64_t kWide = 128;

Result<> check_marlin(const Request& request, bool any_fp8) {
  if (!any_fp8) return invalid("the marlin layout is for FP8, and no module is; set quantization");
  if (request.execution == Execution::w8a8)
    return invalid("the marlin layout is weight-only, not w8a8");
  if (request.fp8_dtype != DType::float8_e4m3fn) {
    return invalid("the marlin layout holds float8_e4m3fn, not {}", name(request.fp8_dtype));
  }
  return {};
}

// Where a split or the end of a member cuts the checkpoint's blocks, their scales are repeated onto
// the coarsest grid that nothing cuts.
Block stored_block(const Module& module, const Format& format) {
  const Scheme& scheme = *format.scheme;
  const std::int64_t columns = module.held_columns.count;
  if (format.shared_scale) return {module.local_rows(), columns};
  if (!scheme.has_blocks()) return {1, columns};
  Block block = scheme.block;
  const bool rows_split = module.split == Split::rows || module.split == Split::padded_rows;
  for (const Member& member : module.members) {
    if (rows_split || &member != &module.members.back())
      block.rows = std::gcd(block.rows, member.local_rows);
  }
  if (module.split == Split::columns) block.columns = std::gcd(block.columns, columns);
  return block;
}

// The rows and columns, as vLLM pads them. `group` is 1 if a row has one scale.
std::pair<std::int64_t, std::int64_t> pad_dense(std::int64_t rows, std::int64_t columns,
                                                std::int64_t group) {
  const std::pair wide(round_up(rows, kNarrow), round_up(columns, std::lcm(kWide, group)));
  const std::pair tall(round_up(rows, kWide), round_up(columns, std::lcm(kNarrow, group)));
  return std::ranges::min(wide, tall, {}, [](const auto& sides) {
    return std::pair(sides.first * sides.second, sides.first + sides.second);
  });
}

// Gate and up are padded each, to the columns of the matrix that follows them.
void pad_experts(const Module& module, std::int64_t group, Layout& layout) {
  if (module.members.size() == 1) {
    layout.rows = round_up(layout.rows, kWide);
  } else {
    const std::int64_t width = module.members[0].local_rows;
    const std::int64_t next_group = module.split == Split::none ? group : std::gcd(group, width);
    layout.first_rows[1] = round_up(width, std::lcm(kNarrow, next_group));
    layout.rows = 2 * layout.first_rows[1];
  }
  layout.columns = round_up(layout.columns, std::lcm(kNarrow, group));
}

Result<> make_marlin(const Module& module, const Scheme& scheme, DType dtype, Layout& layout) {
  const bool grouped = scheme.has_blocks();
  const std::int64_t group = grouped ? std::gcd(layout.block.columns, marlin::kMostGroup) : 1;
  if (grouped && group < marlin::kLeastGroup) {
    return fail(ErrorKind::unsupported,
                "{} would need a scale for every {} of its {} columns, and Marlin takes groups of "
                "32, 64 or 128; use a smaller tp_size, ep_size for experts, or the plain layout",
                module.name, group, layout.columns);
  }
  if (module.experts == 0) {
    std::tie(layout.rows, layout.columns) = pad_dense(layout.rows, layout.columns, group);
  } else {
    pad_experts(module, group, layout);
  }
  layout.marlin = true;
  layout.block = {1, grouped ? group : layout.columns};
  layout.scale_dtype = layout.vector_dtype = dtype;
  layout.scale_factor = marlin::scale_factor(dtype);
  return {};
}

}  // namespace

Result<Target> Target::choose(const Request& request, const Model& model, const Formats& formats) {
  Target target{.execution = request.execution, .fp8_dtype = request.fp8_dtype};
  if (model.dtype == DType::float16) target.marlin_dtype = DType::float16;
  bool any_fp8 = false;
  bool any_w8a8 = false;
  for (const Format& format : formats.modules) {
    any_fp8 |= format.scheme.has_value();
    any_w8a8 |= target.activations_of(format) != Activations::wide;
  }
  target.marlin = request.layout == LayoutKind::marlin;
  if (target.marlin) KVLANE_TRY(check_marlin(request, any_fp8));
  if (const auto capability = request.compute_capability; capability && any_fp8) {
    const bool w8a8 = request.execution == Execution::w8a8;
    const int least = w8a8 ? kLeastFp8Capability : kLeastMarlinCapability;
    if (*capability < least) {
      return fail(ErrorKind::unsupported, "{} needs a compute_capability of {} or more, not {}",
                  w8a8 ? "w8a8" : "FP8", least, *capability);
    }
    if (*capability < kLeastFp8Capability || !any_w8a8) {
      target.execution = Execution::weight_only;
      target.marlin |= request.layout == LayoutKind::automatic && check_marlin(request, any_fp8);
    }
  }
  if (target.marlin) target.execution = Execution::weight_only;
  return target;
}

std::string Target::rounding() const {
  if (marlin) return fmt::format("the marlin layout for {}", name(marlin_dtype));
  return fp8_dtype == DType::float8_e4m3fn ? "" : std::string(name(fp8_dtype));
}

Activations Target::activations_of(const Format& format) const {
  if (!format.scheme || execution == Execution::weight_only) return Activations::wide;
  const Activations declared = format.scheme->activations;
  return declared == Activations::wide && execution == Execution::w8a8 ? Activations::dynamic
                                                                       : declared;
}

Result<Layout> Layout::of(const Module& module, const Format& format, const Target& target) {
  Layout layout;
  layout.dtype = format.scheme ? target.fp8_dtype : format.wide_dtype;
  layout.vector_dtype = format.vector_dtype;
  layout.columns = module.held_columns.count;
  for (const Member& member : module.members) {
    layout.first_rows.push_back(layout.rows);
    layout.rows += member.local_rows;
  }
  if (!format.scheme) return layout;
  layout.scale_factor = target.scale_factor();
  layout.block = stored_block(module, format);
  if (target.marlin) KVLANE_TRY(make_marlin(module, *format.scheme, target.marlin_dtype, layout));
  layout.grid_rows = divide_up(layout.rows, layout.block.rows);
  layout.grid_columns = divide_up(layout.columns, layout.block.columns);
  return layout;
}

std::int64_t Layout::scale_index(std::int64_t grid_row, std::int64_t grid_column) const {
  if (!marlin) return grid_row * grid_columns + grid_column;
  if (grid_columns == 1) return marlin::channel_index(grid_row);
  return grid_column * grid_rows + marlin::group_index(grid_row);
}

std::int64_t Layout::vector_index(std::int64_t row) const {
  return marlin ? marlin::channel_index(row) : row;
}

}  // namespace kvlane::weights
