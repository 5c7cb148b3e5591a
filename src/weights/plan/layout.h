// Where a module's elements, scales and bias lie in its tensors.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "weights/plan/formats.h"

namespace kvlane::weights {

// The kernels that a shard is prepared for.
struct Target {
  static Result<Target> choose(const Request& request, const Model& model, const Formats& formats);

  [[nodiscard]] Activations activations_of(const Format& format) const;
  // What scales are multiplied by: e4m3fnuz reads the same codes as half as much.
  [[nodiscard]] float scale_factor() const { return fp8_dtype == DType::float8_e4m3fn ? 1 : 2; }
  [[nodiscard]] std::string_view layout_name() const { return marlin ? "marlin" : "plain"; }
  // What it takes from FP8 weights or their scales for good, in words. Empty: nothing.
  [[nodiscard]] std::string rounding() const;

  Execution execution = Execution::automatic;  // Automatic: as each module's scheme says.
  bool marlin = false;
  DType fp8_dtype = DType::float8_e4m3fn;
  DType marlin_dtype = DType::bfloat16;  // Of its activations, scales and biases.
};

// Of one matrix. A stack of experts repeats it.
struct Layout {
  static Result<Layout> of(const Module& module, const Format& format, const Target& target);

  [[nodiscard]] std::int64_t scale_index(std::int64_t grid_row, std::int64_t grid_column) const;
  [[nodiscard]] std::int64_t vector_index(std::int64_t row) const;

  bool marlin = false;
  DType dtype = DType::bfloat16;  // Of one element, even where Marlin packs four into an int32.
  DType scale_dtype = DType::float32;
  DType vector_dtype = DType::bfloat16;
  float scale_factor = 1;
  std::int64_t rows = 0;  // Padding included.
  std::int64_t columns = 0;
  std::vector<std::int64_t> first_rows;  // Of each member.
  Block block;                           // Always within one block of the checkpoint's.
  std::int64_t grid_rows = 0;
  std::int64_t grid_columns = 0;
};

}  // namespace kvlane::weights
