// The prefill half of a demo or benchmark, and decode's handle on it through a socket.
#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <string>

#include "bench/harness/side.h"
#include "bench/harness/socket.h"

namespace kvlane::harness {

// Obeys a RemotePrefill until that hangs up.
Result<> serve_prefill(const Socket& socket, const AgentOptions& options);

class RemotePrefill {
 public:
  static Result<RemotePrefill> start(Socket socket, const Workload& workload);

  // Of the first `tokens` in Workload::block_table(seed). Returns the ticket.
  Result<std::string> offer(const Route& route, std::uint64_t seed, std::int64_t tokens,
                            bool ready = true);
  // Marks the last offer's layers one by one. Returns when the last was, by prefill's clock.
  Result<std::chrono::steady_clock::time_point> pace(double layer_seconds);
  // Waits for all offers, and fails if one has.
  Result<Usage> finish();
  // Gives those offers up instead.
  void cancel();
  // The workload's number of contiguous bytes, through the socket itself.
  Result<> stream(std::span<std::byte> into, bool spin);

 private:
  explicit RemotePrefill(Socket socket) : socket_(std::move(socket)) {}

  Socket socket_;
};

}  // namespace kvlane::harness
