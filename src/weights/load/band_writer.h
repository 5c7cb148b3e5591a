// Moves matrices from their source into storage, in bands of rows. It refuses values that aren't
// finite, or that the stored dtype can't hold. The host's and the GPU's give the same bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "weights/load/bands.h"
#include "weights/store/stored_member.h"

namespace kvlane::weights {

// The whole blocks that share a scale with the rank's slice of a matrix.
struct Cover {
  Cover(const Source& whole, const StoredMember& to);

  Range rows;
  Range columns;
  Scales scales;  // Zeros, as yet.
};

// Its calls return once storage is written.
class BandWriter {
 public:
  static std::unique_ptr<BandWriter> create(const Storage& storage, int threads);
  virtual ~BandWriter() = default;

  // Converts the rank's slice to the member's dtype. Without `scaling`, equal dtypes keep their
  // bytes.
  virtual Result<> copy(const Source& slice, const StoredMember& to,
                        std::optional<Scaling> scaling) = 0;
  virtual Result<float> amax(const Source& matrix) = 0;
  // A shard file's tensor, as it is.
  virtual Result<> copy_stored(const Source& source, std::byte* to) = 0;
  // By channel or block. It reads all that shares a scale with the rank's slice of `whole`.
  Result<> quantize(const Source& whole, const StoredMember& to);

  static Result<> copy_vector(const Source& whole, const StoredMember& to);

 protected:
  // `covered` is what the cover takes in. It fills in the scales.
  virtual Result<> quantize_cover(const Source& covered, Cover& cover, const StoredMember& to) = 0;
};

std::unique_ptr<BandWriter> make_host_band_writer(int threads);
std::unique_ptr<BandWriter> make_gpu_band_writer(Gpu& gpu, int threads);

}  // namespace kvlane::weights
