// A decode process, which is this one, and a prefill process on this host or another.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "bench/harness/prefill.h"
#include "bench/harness/side.h"

namespace kvlane::harness {

// How a hand-off differs from the plainest.
struct Variant {
  Route route{};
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

class ProcessPair {
 public:
  // Forks, so the process must have no other thread.
  static Result<std::unique_ptr<ProcessPair>> start(const Workload& workload,
                                                    const AgentOptions& options = {});
  // `socket` leads to serve_prefill.
  static Result<std::unique_ptr<ProcessPair>> join(Socket socket, const Workload& workload,
                                                   const AgentOptions& options);
  ProcessPair(const ProcessPair&) = delete;
  ProcessPair& operator=(const ProcessPair&) = delete;
  ~ProcessPair();

  // Negative if it is on another host.
  [[nodiscard]] pid_t prefill_pid() const { return child_; }
  [[nodiscard]] RemotePrefill& prefill() { return *prefill_; }
  [[nodiscard]] Side& decode() { return *decode_; }

  // Hands over one token, which is all but free once the two agents know each other. Returns the
  // seconds.
  Result<double> make_contact(const Route& route);
  // Moves the workload between blocks that `seed` picks, and verifies decode's whole pools.
  Result<HandOff> hand_off(const Variant& variant, std::uint64_t seed);
  // Sends as many contiguous bytes, pool to pool, through one plain TCP stream. Returns the seconds
  // of the faster of a blocking and a polling one.
  Result<double> stream();
  // Prefill's, then decode's.
  Result<std::array<Usage, 2>> usage();

 private:
  ProcessPair() = default;

  std::optional<RemotePrefill> prefill_;
  std::optional<Side> decode_;
  pid_t child_ = -1;
};

}  // namespace kvlane::harness
