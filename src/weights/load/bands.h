// Reads a matrix on the CPU in bands of rows that stay in a core's cache, and quantizes such bands.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "kernels/convert.h"
#include "memory/host_buffer.h"
#include "weights/plan/scheme.h"
#include "weights/read/source.h"

namespace kvlane::weights {

class Bands {
 public:
  struct Band {
    Range rows;
    std::byte* data;   // Dense.
    std::byte* spare;  // Room for as many float32.
    std::int64_t worker;
  };

  explicit Bands(int threads) : threads_(threads) {}

  // On several threads at once. A band's first row is a multiple of `multiple`.
  Result<> for_each(const Source& matrix, std::int64_t multiple,
                    const std::function<Result<>(const Band&)>& visit);
  Result<float> amax(const Source& matrix);
  [[nodiscard]] int threads() const { return threads_; }

 private:
  int threads_;
  std::optional<HostBuffer> scratch_;
};

// The scales of a band that holds whole blocks, by channel or finer.
class BandScales {
 public:
  static Result<BandScales> find(const Source& matrix, const Bands::Band& band,
                                 const Scheme& scheme, Block block);

  [[nodiscard]] const std::vector<float>& values() const { return values_; }
  // Writes those of the matrix's rows densely, as e4m3fn. `columns` are all of them, unless one
  // scale covers a row.
  void quantize(Range rows, Range columns, std::byte* to) const;

 private:
  [[nodiscard]] const std::byte* row_at(std::int64_t row) const;
  [[nodiscard]] std::int64_t cell_at(std::int64_t row) const;

  Bands::Band band_{};
  DType dtype_ = DType::bfloat16;
  std::int64_t columns_ = 0;
  Block block_;
  std::vector<float> values_;
  std::vector<Scaling> scalings_;
};

// All are for values whose largest magnitude is `amax`.
Result<> check_finite(const Source& source, float amax);
Result<> check_fits(const Source& source, float amax, DType dtype);
inline float scale_under(const Scheme& scheme, float amax) {
  return scale_for(scheme.granularity, amax, scheme.power_of_two);
}

}  // namespace kvlane::weights
