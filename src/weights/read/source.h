// A tensor that is yet to be read, from a file or from a caller's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/view.h"
#include "io/file.h"
#include "kernels/walk.h"
#include "kvlane/result.h"
#include "memory/host_buffer.h"

namespace kvlane {
class Gpu;
}  // namespace kvlane

namespace kvlane::weights {

using Shape = std::vector<std::int64_t>;

std::int64_t count_elements(const Shape& shape);
std::string format_shape(const Shape& shape);  // As "[2, 128]".

struct Range {
  [[nodiscard]] std::int64_t end() const { return first + count; }

  std::int64_t first = 0;
  std::int64_t count = 0;
};

// Of a tensor in a file, whose dtype DType has no word for.
struct Foreign {
  std::string_view dtype{};
  std::int64_t bits = 0;
};

// What a file's header says of a tensor.
struct Form {
  [[nodiscard]] std::int64_t bytes() const {
    return foreign.dtype.empty() ? count_elements(shape) * element_bytes(dtype)
                                 : count_elements(shape) * foreign.bits / 8;
  }

  std::string name;
  DType dtype = DType::float32;
  Shape shape{};
  Foreign foreign{};
};

// Narrowing one reads nothing, so only the slice that is wanted is ever copied.
class Source {
 public:
  static Result<Source> in_memory(std::string name, const TensorView& tensor);
  // One that can only be checked, and not read.
  static Source of_form(Form form) {
    return in_file(std::move(form.name), nullptr, 0, form.dtype, form.shape);
  }
  // Dense.
  static Source in_file(std::string name, std::shared_ptr<const File> file, std::int64_t offset,
                        DType dtype, const Shape& shape, Foreign foreign = {});

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::string label() const;  // The file, if any, and the name.
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] std::string_view dtype_name() const;
  [[nodiscard]] Shape shape() const;
  [[nodiscard]] std::int64_t length(std::size_t axis) const { return axes_[axis].count; }
  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] Form form() const { return {name_, dtype_, shape(), foreign_}; }
  [[nodiscard]] const File* file() const { return file_.get(); }
  [[nodiscard]] Gpu* gpu() const { return gpu_; }  // That holds it, if any.
  [[nodiscard]] Walk walk() const;                 // Of one in memory.
  [[nodiscard]] bool holds_integers() const;       // Of 32 bits, or in a file also of 64.
  // A matrix whose columns are dense, so that reading few rows of it is slow.
  [[nodiscard]] bool is_transposed() const;
  [[nodiscard]] bool overlaps(const Extent& memory) const;

  [[nodiscard]] Source renamed(std::string name) const;
  [[nodiscard]] Source narrow(std::size_t axis, Range range) const;
  [[nodiscard]] Source select(std::int64_t index) const;  // Along the first axis, which it loses.
  [[nodiscard]] Source transposed() const;                // Of a matrix.
  // These three are for a dense one.
  [[nodiscard]] Source reshaped(const Shape& shape) const;
  [[nodiscard]] Source flattened() const { return reshaped({count_elements(shape())}); }
  [[nodiscard]] Source as_bytes() const;  // Flat, as uint8, whatever its dtype.
  [[nodiscard]] Source owning(std::shared_ptr<const void> memory) const;  // Which it lies in.
  // One that stays readable after the caller's memory has gone.
  Result<Source> keep() const;

  Result<> read(std::byte* dense) const;
  // In stretches of its first axis, one for each thread, which passes its elements to `check`.
  using Check = std::function<Result<>(const std::byte*, std::int64_t count)>;
  Result<> read_in_parallel(std::byte* dense, int threads, const Check& check = {}) const;
  // For scales. It takes uint8 as e8m0.
  Result<std::vector<float>> read_floats() const;
  Result<std::vector<std::int32_t>> read_integers() const;  // They must fit.
  Result<bool> is_zero() const;                             // Throughout, in any dtype.

 private:
  void make_dense(const Shape& shape);
  [[nodiscard]] std::int64_t element_size() const;
  Result<> read_transposed(std::byte* dense) const;
  Result<> download(std::byte* dense) const;

  std::string name_;
  DType dtype_ = DType::uint8;
  Foreign foreign_;
  std::vector<Axis> axes_;
  std::int64_t offset_ = 0;  // From the file's start, or from `memory_`.
  std::shared_ptr<const File> file_;
  std::byte* memory_ = nullptr;
  Extent extent_{};  // Of the caller's memory.
  Gpu* gpu_ = nullptr;
  std::shared_ptr<const void> kept_;
};

}  // namespace kvlane::weights
