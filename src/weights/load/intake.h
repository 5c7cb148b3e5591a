// The step of a load that writes nothing until its end: it checks each tensor against the shard
// and against those before it. A copy serves as a rehearsal.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "weights/load/arrivals.h"
#include "weights/load/kv_scales.h"
#include "weights/plan/scales.h"
#include "weights/read/checkpoint.h"

namespace kvlane::weights {

enum class Origin : std::uint8_t {
  own_checkpoint,  // The one that the blueprint was made from.
  checkpoint,
  push,
  pull,  // Its weights and vectors can't be read yet.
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
  // `storage` holds what was pushed, so it is needed only for that.
  Intake(const Blueprint& blueprint, const Owed& owed, const Storage* storage = nullptr)
      : blueprint_(&blueprint),
        storage_(storage),
        arrivals_(blueprint, owed),
        kv_scales_(blueprint) {}

  // A failure changes nothing. With `brings_scales`, an FP8 weight needs no tensor of scales.
  Result<Admitted> admit(const Source& source, Origin origin, bool brings_scales = false);
  // Fails unless all of the checkpoint's tensors would pass, and leave no module half given.
  Result<> rehearse(const Checkpoint& checkpoint, Origin origin) const;
  Result<> check_whole() const;
  // The input and KV scales, once all is whole.
  Result<> write_scales(Storage& storage);
  // Logs what wasn't taken as given, and after a shard's first load also what it still lacks.
  void warn(bool first_load);

  [[nodiscard]] const Arrivals& arrivals() const { return arrivals_; }

 private:
  // Of a tied embedding and head, the one that came first, and was written.
  struct Tied {
    bool is_head = false;
    std::optional<Source> in_file;
    bool alone = true;
  };

  struct InputScale {
    float largest = 0;
    std::int64_t members = 0;  // That have given a valid one.
  };

  [[nodiscard]] bool is_second_of_tied(const Route& route) const;
  Result<> admit_second_of_tied(const Source& source, const Route& route, Origin origin);
  Result<> admit_scales(const Source& source, Origin origin, Admitted& admitted);
  Result<> admit_input_scales(const Source& source, const Route& route);
  void warn_of_head();

  const Blueprint* blueprint_;
  const Storage* storage_;
  Arrivals arrivals_;
  KvScales kv_scales_;
  std::map<ExpertId, InputScale> input_scales_;
  std::map<ExpertId, float> shared_scales_;
  std::optional<Tied> tied_;
  Warnings warnings_;
};

Error cannot_tie(const Source& source, std::string_view fault);

// One expert's share of a tensor.
Source of_expert(const Source& source, const Route& route, std::int64_t expert);

}  // namespace kvlane::weights
