// A blocking TCP connection between two of the command's processes. It is Asio's, which only
// socket.cc includes.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "io/address.h"
#include "kvlane/result.h"

namespace kvlane::harness {

class Socket {
 public:
  // Both ends of a connection over loopback, which a fork may then separate.
  static Result<std::array<Socket, 2>> pair();
  // Waits for one caller.
  static Result<Socket> accept_one(const Address& address);
  // It tries for some seconds, since the other host's command may still be starting.
  static Result<Socket> connect_to(const Address& address);

  [[nodiscard]] Address local_address() const;
  [[nodiscard]] int descriptor() const;

  // With `spin` these never sleep, as an agent's lane doesn't while it has work.
  Result<> send(std::span<const std::byte> bytes, bool spin = false) const;
  Result<> receive(std::span<std::byte> bytes, bool spin = false) const;
  // Up to 64 KiB, after its length.
  Result<> send_text(std::string_view text) const;
  Result<std::string> receive_text() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace kvlane::harness
