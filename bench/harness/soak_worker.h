// One process of the soak: an agent on a tiny pool, which does as the router says and checks every
// byte of every block that it uses.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "bench/harness/socket.h"
#include "kvlane/agent.h"

namespace kvlane::harness {

inline constexpr std::int64_t kSoakBlocks = 64;
inline constexpr std::int64_t kSoakBlockSize = 16;

// Between the router and a worker, which are one program.
struct Note {
  enum class Type : std::uint8_t {
    // To a worker.
    offer,
    pull,
    cancel,
    reset,   // All of its connections.
    report,  // Sent back, with `stats`.
    // To the router.
    offered,
    ended,
    broken,  // Wrong bytes, or a call that failed.
  };

  Type type{};
  std::uint64_t request = 0;
  std::int64_t tokens = 0;
  std::int64_t skip_tokens = 0;
  std::optional<std::int64_t> cancel_after_us{};
  std::optional<ErrorKind> failure{};
  std::int64_t bytes = 0;  // Of a pull that succeeded.
  AgentStats stats{};
  std::array<char, 320> text{};  // A ticket, or a failure's message.
};

// Until the router closes the socket.
void run_soak_worker(const Socket& socket, const Result<AgentOptions>& options);

}  // namespace kvlane::harness
