#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bench/harness/pool.h"

namespace kvlane::harness {

// One figure and its reference, timed turn about, once each in every round. The JSON's keys call
// the reference `ceiling`, though it is no upper bound.
struct Comparison {
  void add(double own, double ceilings) {
    seconds.push_back(own);
    ceiling_seconds.push_back(ceilings);
  }

  std::string name{};
  std::string path{};  // The transport, or the threads.
  std::string ceiling{};
  std::int64_t bytes = 0;
  std::int64_t run_bytes = 0;
  bool times_a_tail = false;  // Most of the bytes have moved before the clock starts.
  std::vector<double> seconds{};
  std::vector<double> ceiling_seconds{};
};

struct BenchReport {
  [[nodiscard]] std::string table() const;
  [[nodiscard]] std::string json() const;

  Workload workload{};
  std::vector<Comparison> comparisons{};
  std::int64_t staging_bytes = 0;  // The most that any agent had.
  double idle_cores = 0;           // The busier process, with its agents connected.
};

}  // namespace kvlane::harness
