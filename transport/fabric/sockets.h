// libfabric doesn't give out its TCP sockets, so they are found by their addresses.
#pragma once

#include <functional>
#include <string>

namespace kvlane::transport::fabric {

// Each is a sockaddr's bytes. `there` is empty for a socket that listens.
using SocketFilter = std::function<bool(const std::string& here, const std::string& there)>;

// Shuts down those of this process's sockets that `is_ours` picks, and leaves them open.
void cut_sockets(const SocketFilter& is_ours);

}  // namespace kvlane::transport::fabric
