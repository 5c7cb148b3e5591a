// Streams a checkpoint's tensors into the files of its quantized copy, a band at a time.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "io/new_file.h"
#include "weights/load/bands.h"
#include "weights/read/safetensors.h"
#include "weights/write/outputs.h"

namespace kvlane::weights {

// Its codes and scales are those of a load: both find them with Bands and BandScales.
class OutputWriter {
 public:
  // `outputs` are all of the checkpoint's, since members that share a scale may be in any file.
  OutputWriter(const Blueprint& blueprint, std::span<const Output> outputs, int threads);

  Result<> write(const Output& output, const NewFile& file, const Header& header);

 private:
  // Members under one per-tensor scale.
  struct Shared {
    std::vector<Source> matrices;
    float scale = 0;  // Until it is found.
  };

  Result<> copy(const Output& output, const NewFile& file, std::int64_t offset);
  Result<> write_by_tensor(const Output& output, const NewFile& file, std::int64_t codes_offset,
                           std::int64_t scale_offset);
  Result<> write_by_band(const Output& output, Range member, const NewFile& file,
                         std::int64_t codes_offset, std::int64_t scales_offset);

  const Blueprint& blueprint_;
  Bands bands_;
  std::map<ExpertId, Shared> shared_;
};

}  // namespace kvlane::weights
