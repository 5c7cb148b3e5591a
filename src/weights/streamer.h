// Moves matrices from their source into storage, in bands of rows that stay in a core's cache.
// It refuses values that aren't finite, or that the stored dtype can't hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "kernels/convert.h"
#include "memory/host_buffer.h"
#include "weights/stored_part.h"

namespace kvlane::weights {

class Streamer {
 public:
  explicit Streamer(int threads) : threads_(threads) {}

  // Converts the rank's slice to the part's dtype. Without `scaling`, equal dtypes keep their
  // bytes.
  Result<> copy(const Source& slice, const StoredPart& to, std::optional<Scaling> scaling = {});
  // By channel or block. It reads all that shares a scale with the rank's slice of `whole`.
  Result<> quantize(const Source& whole, const StoredPart& to);
  Result<float> amax(const Source& matrix);

  static Result<> copy_vector(const Source& whole, const StoredPart& to);

 private:
  struct Band {
    Range rows;
    std::byte* data;   // Dense.
    std::byte* spare;  // Room for as many float32.
    std::int64_t worker;
  };

  // A band's first row is a multiple of `multiple`.
  Result<> for_each_band(const Source& matrix, std::int64_t multiple,
                         const std::function<Result<>(const Band&)>& visit);

  int threads_;
  std::optional<HostBuffer> scratch_;
};

// Both are for values whose largest magnitude is `amax`.
Result<> check_finite(const Source& source, float amax);
float scale_under(const Scheme& scheme, float amax);

}  // namespace kvlane::weights
