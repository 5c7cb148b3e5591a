// What the two ends of a UCX link tell each other. docs/protocol.md describes it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "kvlane/result.h"
#include "transport/ucx/settings.h"

namespace kvlane::transport::ucx {

// The header of every active message. An unknown type is ignored.
struct Signal {
  enum class Type : std::uint32_t {  // NOLINT(performance-enum-size): its size on the wire
    none = 0,
    attach = 1,  // To the sender: start. `value` is 1 if the receiver has mapped the ring.
    ring = 2,    // To the receiver: the ring's slot `slot` holds `value` bytes.
    chunk = 3,   // To the receiver: the message's data, which takes up the window's slot `slot`.
    credit = 4,  // To the sender: the slots whose bits are set in `value` are free again.
  };

  Type type{};
  std::uint32_t slot = 0;
  std::uint32_t value = 0;
};
static_assert(sizeof(Signal) == 12);

// How a receiver on the same host finds the sender's ring.
struct RingAddress {
  std::int32_t segment = -1;  // Negative if there is no ring.
  std::uint64_t token = 0;    // The ring's first word, until it is attached.
};

struct LinkAddress {
  static Result<LinkAddress> decode(std::string_view bytes);
  [[nodiscard]] std::string encode() const;

  Settings settings{};
  std::string worker{};
  RingAddress ring{};
};

}  // namespace kvlane::transport::ucx
