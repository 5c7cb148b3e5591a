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

struct HandOff {
  double seconds = 0;  // From the call of pull to the return of wait.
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
  // Forks, so it must come before the first thread.
  static Result<std::unique_ptr<ProcessPair>> start(const Workload& workload);
  ProcessPair(const ProcessPair&) = delete;
  ProcessPair& operator=(const ProcessPair&) = delete;
  ~ProcessPair();

  [[nodiscard]] pid_t prefill_pid() const { return child_; }
  [[nodiscard]] Pool& decode_pool() { return decode_->pool(); }

  // Moves the workload between blocks that `seed` picks, and verifies decode's whole pool.
  Result<HandOff> hand_off(bool shared_memory, std::uint64_t seed);
  // Sends as many contiguous bytes, pool to pool, through one plain TCP stream. Returns seconds.
  Result<double> stream(bool spin);
  // Prefill's, then decode's.
  Result<std::array<Usage, 2>> usage();

 private:
  explicit ProcessPair(Workload workload) : workload_(std::move(workload)) {}

  Workload workload_;
  std::unique_ptr<Side> decode_;
  Descriptor socket_;
  pid_t child_ = -1;
};

}  // namespace kvlane::cli
