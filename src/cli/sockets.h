// Plain sockets between the command's two processes.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "core/descriptor.h"
#include "kvlane/result.h"

namespace kvlane::cli {

// Both ends of a TCP connection over loopback.
Result<std::array<Descriptor, 2>> connect_tcp_pair();

// With `spin` these never sleep, as an agent's data thread doesn't while it has work.
Result<> send_all(const Descriptor& socket, std::span<const std::byte> bytes, bool spin = false);
Result<> receive_all(const Descriptor& socket, std::span<std::byte> bytes, bool spin = false);

}  // namespace kvlane::cli
