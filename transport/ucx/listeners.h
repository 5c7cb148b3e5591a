#pragma once

#include <string_view>
#include <vector>

#include "core/fork.h"

namespace kvlane::transport::ucx {

// Where the worker with that address listens for TCP. It has no other TCP ports, and its peer dials
// only these. Those on another machine's loopback are left out, and `own_address`, of a worker
// here, tells which they are. Empty for an address of an unknown form.
std::vector<SocketAddress> listeners_of(std::string_view worker_address,
                                        std::string_view own_address);

}  // namespace kvlane::transport::ucx
