// Plain sockets between the command's two processes.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "core/descriptor.h"
#include "io/address.h"
#include "kvlane/result.h"

namespace kvlane::harness {

// Both ends of a TCP connection over loopback.
Result<std::array<Descriptor, 2>> connect_tcp_pair();

// Waits for one caller.
Result<Descriptor> accept_one(const Address& address);
// It tries for some seconds, since the other host's command may still be starting.
Result<Descriptor> connect_to(const Address& address);
Result<Address> local_address(const Descriptor& socket);

// Up to 64 KiB, after its length.
Result<> send_text(const Descriptor& socket, std::string_view text);
Result<std::string> receive_text(const Descriptor& socket);

// With `spin` these never sleep, as an agent's data thread doesn't while it has work.
Result<> send_all(const Descriptor& socket, std::span<const std::byte> bytes, bool spin = false);
Result<> receive_all(const Descriptor& socket, std::span<std::byte> bytes, bool spin = false);

}  // namespace kvlane::harness
