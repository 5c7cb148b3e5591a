// What a soak saw. Wrong bytes and hangs aren't in it, because the first one ends the soak.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "kvlane/result.h"

namespace kvlane::harness {

struct Footprint {
  static Footprint of(pid_t process);

  std::int64_t resident_bytes = 0;
  std::int64_t descriptors = 0;
};

struct SoakReport {
  struct Sample {
    explicit Sample(std::int64_t after) : requests(after) {}

    std::int64_t requests;
    std::int64_t pinned_blocks = 0;  // Of all processes.
    Footprint prefill;
    Footprint decode;
  };

  // Fails if something leaked.
  Result<> verdict() const;
  [[nodiscard]] std::string table() const;
  [[nodiscard]] std::string json() const;

  std::int64_t requests = 0;
  std::int64_t cancellations = 0;
  std::int64_t kills = 0;
  std::int64_t resets = 0;
  std::int64_t cable_pulls = 0;
  std::string no_cables;  // Why the processes were on loopback, if they were.
  std::int64_t bytes = 0;
  double seconds = 0;
  // By how they ended. Those of a killed process never did.
  std::map<std::string, std::int64_t> offers;
  std::map<std::string, std::int64_t> pulls;
  std::vector<Sample> samples;
  std::int64_t segments_left = 0;
};

}  // namespace kvlane::harness
