#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "weights/read/warnings.h"
#include "weights/store/storage.h"

namespace kvlane::weights {

// A load's q, k and v scales. They are written at its end, when it is known which are absent.
class KvScales {
 public:
  explicit KvScales(const Blueprint& blueprint) : blueprint_(&blueprint) {}

  // From a checkpoint, a layer's k scale stands for its absent q and v scales. Pushed alone, it
  // takes along only those that equal the old k scale.
  Result<> stage(const Route& route, const Source& source, bool from_checkpoint,
                 Warnings& warnings);
  Result<> write(Storage& storage, Warnings& warnings) const;
  // Of those that the config announces.
  void warn_of_absent(Warnings& warnings) const;

 private:
  struct Layer {
    std::array<std::vector<float>, 3> values;  // For the rank's heads. Empty if absent.
    std::array<std::string, 3> names;
    bool from_checkpoint = false;
  };

  const Blueprint* blueprint_;
  std::map<std::int64_t, Layer> layers_;
};

}  // namespace kvlane::weights
