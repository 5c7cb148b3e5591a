#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <compare>
#include <cstdint>

namespace kvlane::protocol {

// Time is always passed in, and never sent: only lengths of time cross the wire.
using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::milliseconds;
inline constexpr Duration kMaxDuration = std::chrono::days(7);

// A third of the lease, so that a renewal may be late.
constexpr Duration renewal_interval(Duration lease) { return std::max(Duration(1), lease / 3); }

// None of these is ever reused by the agent that hands it out.
using Serial = std::uint64_t;    // An offer, hold or pull. A request id is only a label.
using PeerId = std::uint64_t;    // Another agent, in one role, for as long as it is known.
using SocketId = std::uint64_t;  // A control connection. A peer's first has the peer's own id.
using ClaimId = std::uint64_t;   // One hold's or pull's interest in one offer.

// One of the links with a peer, which both ends number alike.
struct LinkId {
  PeerId peer = 0;
  std::int64_t index = 0;
  std::int64_t epoch = 0;  // It rises each time that the link at this index is replaced.

  friend auto operator<=>(const LinkId&, const LinkId&) = default;
};

// Random, so that it tells an agent from an earlier one at the same address.
using Incarnation = std::uint64_t;
// Random, and used once.
using Nonce = std::array<std::uint64_t, 2>;
// The digest of an offer's ticket. That has a nonce, so only the whole ticket gives access.
using OfferKey = std::array<std::uint64_t, 2>;

}  // namespace kvlane::protocol
