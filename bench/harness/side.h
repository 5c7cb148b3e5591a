// One process's pools and agents, each made when it is first asked for.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "bench/harness/pool.h"
#include "kvlane/agent.h"

namespace kvlane::harness {

class Stopwatch {
 public:
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// How a hand-off travels.
struct Route {
  std::string transport{};  // Empty: as the side's own options say.
  bool shared_memory = true;
  bool mapped = false;  // Prefill's pool is one that peers can map.
  std::string card{};   // Empty: as the side's own options say.

  friend auto operator<=>(const Route&, const Route&) = default;
};

// Those between two processes on one host: a mapped cache, shared memory, and the network.
inline std::vector<Route> local_routes() {
  return {{.mapped = true}, {}, {.shared_memory = false}};
}

struct Usage {
  std::int64_t staging_bytes = 0;  // The most that one agent has.
  double cpu_seconds = 0;          // Of the whole process.
};

class Side {
 public:
  Side(Workload workload, AgentOptions options)
      : workload_(std::move(workload)), options_(std::move(options)) {}

  [[nodiscard]] const Workload& workload() const { return workload_; }
  // A new one is filled, as a source.
  Result<Pool*> pool(const Form& form = {});
  Result<Agent*> agent(const Route& route, const Form& form);
  [[nodiscard]] Usage usage() const;

 private:
  Workload workload_;
  AgentOptions options_;
  std::map<Form, Pool> pools_;
  std::map<std::pair<Route, Form>, Agent> agents_;
};

}  // namespace kvlane::harness
