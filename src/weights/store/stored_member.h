// The only code that touches a module's weights, scales and bias in storage. It takes and gives
// them row by row, as e4m3fn with true scales, whatever the layout.
#pragma once

#include <cstddef>
#include <cstdint>

#include "weights/plan/scales.h"
#include "weights/store/storage.h"

namespace kvlane::cuda {
struct Destination;
}  // namespace kvlane::cuda

namespace kvlane::weights {

// One member of one expert. Rows and columns count from the first that the rank holds.
class StoredMember {
 public:
  StoredMember(const Storage& storage, const ShardModule& module, std::int64_t expert,
               std::int64_t member);

  [[nodiscard]] const ShardModule& module() const { return *module_; }
  [[nodiscard]] const Member& member() const { return module_->members[member_]; }
  // The expert's whole matrix, and the member's first row in it.
  [[nodiscard]] std::byte* matrix() const { return weight_; }
  [[nodiscard]] std::int64_t first_row() const { return first_row_; }
  // What put_rows takes.
  [[nodiscard]] DType dtype() const;
  // What the rank holds of the member's whole matrix.
  [[nodiscard]] Source slice_of(const Source& whole) const;

  // Where that row and those after it may be written in place of put_rows. Null if the layout
  // isn't simply what put_rows takes.
  [[nodiscard]] std::byte* place_of(std::int64_t row) const;
  // Threads may put different rows at once.
  void put_rows(Range rows, const std::byte* from, std::int64_t stride_bytes) const;
  // What a GPU needs to do the same, from that row on.
  [[nodiscard]] cuda::Destination destination_of(std::int64_t row) const;
  // The grid lies over the member's whole matrix.
  void put_scales(const Scales& scales) const;
  [[nodiscard]] std::byte* place_of_vector(std::int64_t row) const;
  void put_vector(Range rows, const std::byte* from) const;

  // As multiply_rows, for those of the member's rows.
  void multiply(Range rows, const float* x, std::int64_t tokens, float* out) const;
  [[nodiscard]] float get_scale(std::int64_t row, std::int64_t column) const;
  [[nodiscard]] float get_bias(std::int64_t row) const;

 private:
  const ShardModule* module_;
  std::int64_t member_;
  std::int64_t first_row_;
  std::byte* weight_ = nullptr;
  std::byte* scale_ = nullptr;
  std::byte* vector_ = nullptr;
};

// Fails if the module's layout can't hold one of the scales, which are those of `source`.
Result<> check_storable(const Scales& scales, const ShardModule& module, const Source& source);

}  // namespace kvlane::weights
