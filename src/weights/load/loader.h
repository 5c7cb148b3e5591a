// One load or one update: the same path from tensors, in any order, to a shard's storage.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "weights/load/band_writer.h"
#include "weights/load/intake.h"

namespace kvlane::weights {

class Loader {
 public:
  Loader(const Blueprint& blueprint, Storage storage, const Owed& owed, int threads,
         Progress progress);

  Result<> take(const Source& source, Origin origin);
  // For a checkpoint that has been rehearsed.
  Result<> take_all(const Checkpoint& checkpoint, Origin origin);
  Result<> finish(bool first_load);

  // For tensors that have all been admitted to a copy of intake(). The caller stores the weights by
  // itself, and the rest with the next three. Until end_rehearsed, the load counts as broken.
  void begin_rehearsed(Intake rehearsed);
  Result<> put(const Source& source, const Admitted& admitted);
  Result<> put_scales(const ShardModule& module, std::int64_t expert, std::int64_t member,
                      const Scales& scales);
  Result<> complete(std::int64_t module);
  void note_write() { has_written_ = true; }
  void end_rehearsed() { is_broken_ = false; }
  // Whether members of the module have come that wait for the others' amax.
  [[nodiscard]] bool is_waiting(std::int64_t module) const;

  [[nodiscard]] const Intake& intake() const { return intake_; }
  [[nodiscard]] bool has_written() const { return has_written_; }
  // A failure came after its tensor was admitted, so the load can't go on.
  [[nodiscard]] bool is_broken() const { return is_broken_; }

 private:
  // Wide members that share a scale wait for the last of them.
  struct Waiting {
    float amax = 0;
    std::vector<std::pair<StoredMember, Source>> slices;
  };

  Result<> write(const Source& source, const Admitted& admitted);
  Result<> write_member(const Source& whole, const StoredMember& to, ExpertId id);
  Result<> keep_waiting(const ExpertId& id, std::int64_t newest);

  const Blueprint& blueprint_;
  Storage storage_;
  Progress progress_;
  Intake intake_;
  std::unique_ptr<BandWriter> band_writer_;
  std::map<ExpertId, Waiting> waiting_;
  std::int64_t completed_ = 0;  // Modules.
  bool has_written_ = false;
  bool is_broken_ = false;
};

}  // namespace kvlane::weights
