// Where kvlane departs from UCX's defaults. A variable that the user has set wins over these,
// and an agent's option over the variable.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <ucp/api/ucp.h>

#include "kvlane/result.h"
#include "transport/transport.h"

namespace kvlane::transport::ucx {

// What the two ends of a link must know of each other, because UCX doesn't check it.
struct Settings {
  std::uint64_t version = 0;  // Major * 1000 + minor, of the library that was loaded.
  std::uint64_t tcp_send_bytes = 0;
  std::uint64_t tcp_receive_bytes = 0;
};

// `near` is empty, or what near_devices has returned.
Result<Settings> configure(ucp_config_t* config, const Options& options,
                           std::span<const std::string> near);

// Of a context's devices, such as "rc_mlx5/mlx5_0:1", the nearest cards, and for peers without a
// card the interface that the agent is at home on. Empty if the context may stay as it is.
std::vector<std::string> near_devices(std::span<const std::string> found, const Options& options);

// Sends UCX's lines to kvlane's log from then on.
void take_log();

}  // namespace kvlane::transport::ucx
