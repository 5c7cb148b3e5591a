// Under a scale per tensor, every server rank asks for the maxima of the same whole matrices. So an
// offer keeps those that it has found.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "feed/cut.h"

namespace kvlane::feed {

// For any thread.
class KnownMaxima {
 public:
  static bool would_keep(const Cut& cut) {
    return cut.kind == Cut::Kind::maxima && cut.granularity == Granularity::tensor &&
           cut.cells() == 1 && !cut.compares();
  }

  [[nodiscard]] std::optional<float> find(const Cut& cut) {
    if (!would_keep(cut)) return std::nullopt;
    const std::scoped_lock lock(mutex_);
    const auto found = known_.find(key_of(cut));
    return found == known_.end() ? std::nullopt : std::optional(found->second);
  }

  void keep(const Cut& cut, float largest) {
    const std::scoped_lock lock(mutex_);
    if (known_.size() < kMostKept) known_.emplace(key_of(cut), largest);
  }

 private:
  static constexpr std::size_t kMostKept = 1 << 18;  // About 40 MiB, for 30 billion weights.

  static Words key_of(const Cut& cut) {
    Words key{cut.slice};
    put_box(key, turned(cut.box, cut.transposed));
    return key;
  }

  std::mutex mutex_;
  std::map<Words, float> known_;
};

}  // namespace kvlane::feed
