// Weights in this process, at either end of a transfer: strided, or in Marlin's layout.
#pragma once

#include <cstddef>
#include <cstdint>

#include "feed/box.h"
#include "weights/store/stored_member.h"

namespace kvlane {
class Work;
}  // namespace kvlane

namespace kvlane::feed {

class Array {
 public:
  Array() = default;
  static Result<Array> of(const std::string& name, const TensorView& tensor);
  // The rank's slice of the member's matrix.
  static Result<Array> of(const weights::StoredMember& member, Device device, DType dtype);

  [[nodiscard]] DType dtype() const { return source_.dtype(); }
  [[nodiscard]] Gpu* gpu() const { return source_.gpu(); }
  [[nodiscard]] std::int64_t bytes() const { return source_.bytes(); }
  [[nodiscard]] bool is_marlin() const { return marlin_rows_ != 0; }

  // By as many of the box's last axes as the array has.
  [[nodiscard]] Array narrow(const Box& box) const;
  // Of one whose axes before the last two have length 1: that matrix, transposed.
  [[nodiscard]] Array transposed() const;

  // Its bytes as rows of `row_bytes`, if each of those is contiguous. Otherwise `base` is null.
  [[nodiscard]] Rows rows(std::int64_t row_bytes) const;
  // To or from dense bytes, on the CPU.
  Result<> copy(Direction direction, std::byte* dense) const;
  // The same within its GPU.
  Result<> queue(Work& work, Direction direction, std::byte* dense) const;

 private:
  weights::Source source_;
  std::size_t axes_ = 0;
  std::int64_t marlin_rows_ = 0;  // Of the padded matrix, in which it has the following corner.
  std::int64_t first_row_ = 0;
  std::int64_t first_column_ = 0;
};

}  // namespace kvlane::feed
