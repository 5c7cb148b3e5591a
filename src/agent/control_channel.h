// Messages over TCP, and the agent's timer, on a thread that never copies KV.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "io/address.h"
#include "kvlane/result.h"
#include "protocol/ids.h"
#include "protocol/message.h"
#include "protocol/secret.h"

namespace kvlane {

// For one peer. The messages of kMaxRequests requests fit.
inline constexpr std::size_t kMaxUnsentBytes = std::size_t{128} << 20;
// Callers that have yet to prove the secret. One more pushes out the oldest.
inline constexpr std::size_t kMaxStrangers = 512;

// Its methods may be called from any thread, take effect in the order of the calls, and, but for
// stop, return at once. A connection that is unknown or gone is ignored.
class ControlChannel {
 public:
  // Called on the channel's thread.
  struct Events {
    // For a caller that has proved the secret, if there is one.
    std::function<Result<protocol::SocketId>(std::string address)> on_accept;
    std::function<void(const Error&)> on_turned_away;
    std::function<void(protocol::SocketId, protocol::Message)> on_message;
    // Nothing more will be read; the connection stays until hang_up. With `refused`, nothing
    // listens at the address that was dialed.
    std::function<void(protocol::SocketId, const Error&, bool refused)> on_failure;
    std::function<void()> on_timer;
  };

  struct Bound {
    Address address;  // Numeric, and with the port that was taken.
    bool loopback = false;
    bool wildcard = false;
  };

  struct Identity {
    protocol::Secret secret{};
    protocol::Incarnation incarnation = 0;
    protocol::Duration patience{};  // For a caller's proof.
  };

  // Takes the port. Nobody can connect to it before start.
  static Result<std::unique_ptr<ControlChannel>> bind(const Address& address, Identity identity);
  virtual ~ControlChannel() = default;

  [[nodiscard]] virtual const Bound& bound() const = 0;
  virtual Result<> start(Events events) = 0;

  // A channel that listens on loopback dials only loopback. Unless `interface` is empty, the
  // connection leaves by that.
  virtual void dial(protocol::SocketId id, std::string address, protocol::Incarnation wanted,
                    std::string interface) = 0;
  virtual void send(protocol::SocketId id, protocol::Message message) = 0;
  // Gives what was sent a second to arrive, then closes.
  virtual void hang_up(protocol::SocketId id) = 0;
  // Replaces the time at which on_timer is called.
  virtual void set_timer(protocol::Time time) = 0;

  // Stops listening, and returns when every connection has been hung up and the thread has ended.
  virtual void stop() = 0;
};

std::string boost_version();

}  // namespace kvlane
