// Messages over TCP, and the agent's timer, on a thread that never copies KV.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "agent/address.h"
#include "kvlane/result.h"
#include "protocol/ids.h"
#include "protocol/message.h"

namespace kvlane {

inline constexpr std::size_t kMaxMessageBytes = std::size_t{4} << 20;

// Its methods may be called from any thread, take effect in the order of the calls, and, but for
// stop, return at once. A peer that is unknown or gone is ignored.
class ControlChannel {
 public:
  // Called on the channel's thread.
  struct Events {
    std::function<Result<protocol::PeerId>(std::string address)> on_accept;
    std::function<void(protocol::PeerId, protocol::Message)> on_message;
    // Nothing more will be read; the connection stays until hang_up.
    std::function<void(protocol::PeerId, const Error&)> on_failure;
    std::function<void()> on_timer;
  };

  struct Bound {
    Address address;  // Numeric, and with the port that was taken.
    bool loopback = false;
    bool wildcard = false;
  };

  static Result<std::unique_ptr<ControlChannel>> listen(const Address& address);
  virtual ~ControlChannel() = default;

  [[nodiscard]] virtual const Bound& bound() const = 0;
  virtual Result<> start(Events events) = 0;

  // A channel that listens on loopback dials only loopback.
  virtual void dial(protocol::PeerId peer, std::string address) = 0;
  virtual void send(protocol::PeerId peer, protocol::Message message) = 0;
  // Gives what was sent a second to arrive, then closes.
  virtual void hang_up(protocol::PeerId peer) = 0;
  // Replaces the time at which on_timer is called.
  virtual void set_timer(protocol::Time time) = 0;

  // Stops listening, and returns when every connection has been hung up and the thread has ended.
  virtual void stop() = 0;
};

std::string boost_version();

}  // namespace kvlane
