#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/copy.h"

namespace kvlane {

// Picks the stores with which to fill a slot that another core will read.
//
// If the two cores share a cache, cached stores keep the chunk out of memory altogether. If they
// don't, every line must first be won back from the reader, and streaming is over twice as fast.
// Threads move, and a virtual machine hides where they are, so we time both and take the cheaper.
class StoreChooser {
 public:
  [[nodiscard]] Stores next() const {
    const bool probe = chunks_ % kProbePeriod == kFirstProbe;
    return (cost(Stores::cached) < cost(Stores::streaming)) != probe ? Stores::cached
                                                                     : Stores::streaming;
  }

  // For chunks of equal size.
  void record(Stores stores, double seconds) {
    // The first chunks pay for page faults.
    if (chunks_++ < kFirstProbe - 1) return;
    double& estimate = costs_[static_cast<std::size_t>(stores)];
    // Limited, so that one chunk during which the thread was preempted doesn't decide.
    estimate = estimate == kUnknown ? seconds : (estimate + std::min(seconds, 1.5 * estimate)) / 2;
  }

 private:
  static constexpr std::uint64_t kProbePeriod = 64;
  static constexpr std::uint64_t kFirstProbe = 8;
  static constexpr double kUnknown = 1e9;

  [[nodiscard]] double cost(Stores stores) const {
    return costs_[static_cast<std::size_t>(stores)];
  }

  std::array<double, 2> costs_{kUnknown, kUnknown};
  std::uint64_t chunks_ = 0;
};

}  // namespace kvlane
