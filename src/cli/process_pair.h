// A prefill process and a decode process, which is this one, each with a pool and agents.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "cli/pool.h"
#include "core/descriptor.h"
#include "kvlane/agent.h"

namespace kvlane::cli {

class Stopwatch {
 public:
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// How a hand-off differs from the plainest.
struct Variant {
  bool shared_memory = true;
  std::int64_t decode_ranks = 1;
  bool fp8 = false;
  double layer_seconds = 0;  // Above 0: the layers become ready one by one, this far apart.
};

struct HandOff {
  // From the first call of pull, or from when the last layer became ready, to the last wait's
  // return.
  double seconds = 0;
  std::string transport;
};

struct Usage {
  std::int64_t staging_bytes = 0;  // The most that one agent has.
  double cpu_seconds = 0;          // Of the whole process.
};

// One process's pool, with an agent that may use shared memory and one that may not. Each agent
// starts when it is first asked for.
class Side {
 public:
  explicit Side(Pool pool) : pool_(std::move(pool)) {}

  [[nodiscard]] Pool& pool() { return pool_; }
  Result<Agent*> agent(bool shared_memory);
  [[nodiscard]] Usage usage() const;

 private:
  Pool pool_;
  std::map<bool, Agent> agents_;
};

class ProcessPair {
 public:
  // Forks, so the process must have no other thread.
  static Result<std::unique_ptr<ProcessPair>> start(const Workload& workload);
  ProcessPair(const ProcessPair&) = delete;
  ProcessPair& operator=(const ProcessPair&) = delete;
  ~ProcessPair();

  [[nodiscard]] pid_t prefill_pid() const { return child_; }
  [[nodiscard]] Pool& decode_pool() { return decode_.at({}).pool(); }

  // Moves the workload between blocks that `seed` picks, and verifies decode's whole pools.
  Result<HandOff> hand_off(const Variant& variant, std::uint64_t seed);
  // Sends as many contiguous bytes, pool to pool, through one plain TCP stream. Returns seconds.
  Result<double> stream(bool spin);
  // Prefill's, then decode's.
  Result<std::array<Usage, 2>> usage();

 private:
  explicit ProcessPair(Workload workload) : workload_(std::move(workload)) {}

  Result<Side*> decode_side(const Form& form);

  Workload workload_;
  std::map<Form, Side> decode_;
  Descriptor socket_;
  pid_t child_ = -1;
};

}  // namespace kvlane::cli
