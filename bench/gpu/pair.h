// A decode process, which is this one, and a prefill process, each with a cache on cuda:0.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "bench/gpu/pool.h"
#include "core/descriptor.h"

namespace kvlane::bench {

struct Route {
  std::string name;
  std::string reported;  // What Pull::transport must end with.
  AgentOptions options{};
  bool allocated = false;   // Prefill's cache is from kvlane::allocate.
  bool transposes = false;  // Decode's is head-major, which makes runs of 256 bytes.
  std::array<Place, 2> places{Place::device, Place::device};  // Prefill's, then decode's.
};

// What a process has used. All is 0 but the CPU's time, unless the driver is the stand-in.
struct Usage {
  static Usage so_far();
  [[nodiscard]] Usage since(const Usage& before) const;

  double cpu_ms = 0;  // Outside the driver.
  std::int64_t driver_calls = 0;
  std::int64_t allocations = 0;  // Calls that allocate, register, export or import memory.
};

struct HandOff {
  double seconds = 0;            // From the call of pull to the return of its wait.
  std::array<Usage, 2> usage{};  // Prefill's, then decode's.
};

class Pair {
 public:
  // It forks, so this process must not have used the GPU.
  Pair(const Route& route, std::int64_t bytes);
  Pair(const Pair&) = delete;
  Pair& operator=(const Pair&) = delete;
  ~Pair();

  // Into other blocks each time. It verifies the route, and every byte of decode's cache.
  HandOff hand_off();

 private:
  struct End {
    End(const Route& route, bool prefill, std::int64_t bytes);

    Pool pool;
    Agent agent;
  };

  [[noreturn]] static void serve(const Descriptor& socket, const Route& route, std::int64_t bytes);

  std::string reported_;
  Descriptor socket_;
  pid_t child_ = 0;
  std::optional<End> decode_;
  std::uint64_t seed_ = 1;
};

}  // namespace kvlane::bench
