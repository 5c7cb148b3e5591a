#pragma once

#include <array>
#include <chrono>
#include <compare>
#include <cstdint>

namespace kvlane::protocol {

// Time is always passed in, and never sent: only lengths of time cross the wire.
using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::milliseconds;
inline constexpr Duration kMaxDuration = std::chrono::days(7);

// None of these is ever reused by the agent that hands it out.
using Serial = std::uint64_t;   // An offer, hold or pull. A request id is only a label.
using PeerId = std::uint64_t;   // A control connection.
using ClaimId = std::uint64_t;  // One hold's or pull's interest in one offer.

// One of a connection's links, which both ends number alike.
struct LinkId {
  PeerId peer = 0;
  std::int64_t index = 0;

  friend auto operator<=>(const LinkId&, const LinkId&) = default;
};

// Random, so that it tells an agent from an earlier one at the same address.
using Incarnation = std::uint64_t;
// Random, and used once.
using Nonce = std::array<std::uint64_t, 2>;
// The digest of an offer's ticket. That has a nonce, so only the whole ticket gives access.
using OfferKey = std::array<std::uint64_t, 2>;

}  // namespace kvlane::protocol
