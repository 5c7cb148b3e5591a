// The part of a load that writes nothing until its end: it checks each tensor against the shard
// and against those before it. A copy serves as a rehearsal.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "weights/arrivals.h"
#include "weights/kv_scales.h"
#include "weights/scales.h"

namespace kvlane::weights {

enum class Origin : std::uint8_t {
  own_checkpoint,  // The one that the blueprint was made from.
  checkpoint,
  push,
};

using ExpertId = std::pair<std::int64_t, std::int64_t>;  // A module, and an expert of it.

// A tensor that has passed, and is to be written.
struct Admitted {
  Route route{};
  std::vector<Scales> scales{};  // If it is a weight's scale: for each of the rank's experts in it.
  bool completes = false;        // Its module.
};

class Intake {
 public:
  Intake(const Blueprint& blueprint, const Owed& owed)
      : blueprint_(&blueprint), arrivals_(blueprint, owed), kv_scales_(blueprint) {}

  // A failure changes nothing.
  Result<Admitted> admit(const Source& source, Origin origin);
  // The order in which to admit them, if all would pass and leave no module half given. Errors name
  // the `checkpoint`.
  Result<std::vector<const Source*>> rehearse(std::span<const Source> sources, Origin origin,
                                              const Path& checkpoint) const;
  Result<> check_whole() const;
  // The input and KV scales, once all is whole.
  Result<> write_scales(Storage& storage) const;

  [[nodiscard]] const Arrivals& arrivals() const { return arrivals_; }

 private:
  Result<> admit_scales(const Source& source, Origin origin, Admitted& admitted);
  Result<> admit_input_scales(const Source& source, const Route& route);

  const Blueprint* blueprint_;
  Arrivals arrivals_;
  KvScales kv_scales_;
  std::map<ExpertId, float> input_scales_;
  std::map<ExpertId, float> shared_scales_;
  bool head_stood_in_ = false;
};

// One expert's share of a tensor.
Source of_expert(const Source& source, const Route& route, std::int64_t expert);

}  // namespace kvlane::weights
