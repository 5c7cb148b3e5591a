#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

#include "kernels/copy.h"

namespace kvlane {

// Picks the stores with which to write chunks: into a slot that another core will read, or into a
// cache.
//
// If two cores share a cache, cached stores keep a slot out of memory altogether. If they don't,
// every line must first be won back from the reader, and non-temporal stores are over twice as
// fast. Into memory, they are the faster on some processors and the slower on others. Threads move,
// and a virtual machine hides where they are, so we time both and take the cheaper. A trial of the
// dearer kind costs time too, so trials become rarer for as long as they change nothing.
class StoreChooser {
 public:
  [[nodiscard]] Stores next() const {
    return cached_ != (trial_left_ > 0) ? Stores::cached : Stores::non_temporal;
  }

  // Calls `write` with those. It returns how many bytes it wrote.
  template <class Write>
  void write_with(Write write) {
    const auto start = std::chrono::steady_clock::now();
    const auto bytes = static_cast<double>(write(next()));
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    if (bytes >= kLeastTimedBytes) record(taken.count() / bytes);
  }

  // How long a byte took, of a chunk that was written as next() said.
  void record(double seconds) {
    // The first chunks pay for page faults.
    if (++chunks_ < kTrialChunks) return;
    double& cost = trial_left_ > 0 ? other_cost_ : cost_;
    // Limited, so that one chunk during which the thread was preempted doesn't decide.
    cost = cost == kUnknown ? seconds : (cost + std::min(seconds, kFarDearer * cost)) / 2;

    if (trial_left_ == 0) {
      if (chunks_ < next_trial_ && cost_ <= kFarDearer * other_cost_) return;
      trial_left_ = kTrialChunks;
      other_cost_ = kUnknown;
      next_trial_ = chunks_ + period_;
      period_ = std::min(2 * period_, kLongestPeriod);
    } else if (other_cost_ > kFarDearer * cost_) {
      trial_left_ = 0;
    } else if (--trial_left_ == 0 && other_cost_ < cost_) {
      cached_ = !cached_;
      std::swap(cost_, other_cost_);
      period_ = kShortestPeriod;
      next_trial_ = chunks_ + period_;
    }
  }

 private:
  static constexpr std::int64_t kShortestPeriod = 128;
  static constexpr std::int64_t kLongestPeriod = 1024;
  // Two laps of the ring: a kind shows its true cost only on slots that it has filled before.
  static constexpr std::int64_t kTrialChunks = 8;
  static constexpr double kLeastTimedBytes = 100'000;
  static constexpr double kFarDearer = 1.5;
  static constexpr double kUnknown = 1e9;

  bool cached_ = false;
  double cost_ = kUnknown;
  double other_cost_ = kUnknown;
  std::int64_t chunks_ = 0;
  std::int64_t trial_left_ = 0;
  std::int64_t next_trial_ = 0;
  std::int64_t period_ = kShortestPeriod;
};

}  // namespace kvlane
