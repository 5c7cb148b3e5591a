// The control channel's messages; docs/protocol.md describes them. Decode dials prefill, and
// a connection carries pulls in that direction only.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "cache/conversion.h"
#include "cache/description.h"
#include "cache/placement.h"
#include "cache/selection.h"
#include "kvlane/result.h"
#include "protocol/abilities.h"
#include "protocol/ids.h"
#include "protocol/terms.h"

namespace kvlane::protocol {

// The versions that this build speaks. New fields and messages don't need a new version.
inline constexpr std::int64_t kWireVersion = 1;
inline constexpr std::int64_t kOldestWireVersion = 1;

// Both ways.

// With a secret, these two come first.
struct Challenge {
  Nonce nonce{};
};

struct Proof {
  Incarnation wanted_incarnation = 0;
  std::string signature{};
};

// From the side that has dialed, but for `received`.
struct Resumption {
  PeerId session = 0;         // Decode's id for prefill. With its incarnation, it names the pair.
  std::int64_t attempt = 0;   // It rises with each connection after the first.
  std::int64_t received = 0;  // Numbered messages, on all connections so far.
  bool probe = false;         // Prefill has dialed, only to ask whether decode has the session.
};

struct Hello {
  std::int64_t version = kWireVersion;
  std::int64_t oldest_version = kOldestWireVersion;
  Incarnation incarnation = 0;
  Incarnation wanted_incarnation = 0;  // From decode: the one in its ticket, or 0 for any.
  std::string address{};
  std::int64_t peer_timeout_ms = 0;       // The other side must be heard at least this often.
  std::vector<std::string> transports{};  // Best first.
  std::string locality{};
  CacheDescription cache{};  // Without layers if the agent has none.
  bool allow_lossy = true;
  DirectWish direct{};
  Capacity capacity{};
  std::int64_t lease_ms = 0;
  Resumption resumption{};

  [[nodiscard]] bool speaks_our_version() const {
    return oldest_version <= kWireVersion && version >= kOldestWireVersion;
  }
};

struct Heartbeat {
  // From prefill: those that it has sent on all links, and one more if it has more to send.
  std::int64_t chunks = 0;
  std::vector<std::int64_t> by_link{};  // Those that it has sent on each, in its present epoch.
  std::int64_t received = 0;            // As in a Resumption.
};

// Why the sender gives up the connection.
struct Goodbye {
  Error error{};
};

struct LinkAddress {
  std::string address{};  // The transport's own bytes.
  Placement placement{};  // From prefill, if the direct path is possible.
  std::int64_t link = 0;
  std::int64_t epoch = 0;
};

// The sender has closed its end of that link.
struct LinkLost {
  std::int64_t link = 0;
  std::int64_t epoch = 0;
  Error error{};
};

// From decode.

// Asks for a link in place of one that was lost.
struct Relink {
  std::int64_t link = 0;
  std::int64_t epoch = 0;
};

// Asks again for the claim's chunks that a lost link was to carry.
struct Resend {
  ClaimId claim = 0;
  std::int64_t link = 0;
  std::vector<PayloadRange> except{};  // What decode has, in ascending order.
};

// Sent once, before the first Pull. It also asks for the links, if there are none yet.
struct UsePlan {
  Plan plan{};
};

// Decode's scales for the pulls that follow, where prefill converts. Until then they are all 1.
struct UseScales {
  PlanScales scales{};
  std::uint64_t id = 0;
};

// Renews the offer, and asks to be told if it ends. Claim ids rise along a connection.
struct Claim {
  ClaimId claim = 0;
  Serial offer = 0;
  OfferKey key{};
  bool send_scales = false;  // Asks for an Offered.
};

// A Claim without a ticket, which waits for its offer if there is none yet. It gets an Offered.
struct ClaimById {
  ClaimId claim = 0;
  std::string request_id{};
  std::int64_t timeout_ms = 0;
};

struct Renew {
  ClaimId claim = 0;
};

struct Pull {
  ClaimId claim = 0;
  std::int64_t first_token = 0;
  std::int64_t end_token = 0;
  std::string weights_version{};
  Digest prompt = 0;                 // Of the token ids before end_token.
  std::uint64_t offered_scales = 0;  // The id that decode takes the offer's scales to have.
  std::uint64_t wire_scales = 0;     // The id in the UseScales that it relies on.
  bool direct = false;               // Asks for Readables. Prefill may send chunks all the same.
};

// In place of a Pull, for an offer of weights. Like a UsePlan, it also asks for the links.
struct Fetch {
  ClaimId claim = 0;
  Question question{};
  std::int64_t bytes = 0;  // That the answer must have.
};

// Asks whether the claim still stands, now that so many bytes of a direct pull have been read.
struct Confirm {
  ClaimId claim = 0;
  std::int64_t bytes = 0;
};

// Ends a pull's claim. It counts as one reader of this rank: a waiver, if nothing was pulled.
struct Release {
  ClaimId claim = 0;
  std::optional<Error> error{};
  std::int64_t rank = 0;  // Of a pull of weights, whose place is not that of its agent's cache.
  std::int64_t ranks = 0;
};

// Ends a hold's claim or a fetch's, which doesn't count.
struct Unclaim {
  ClaimId claim = 0;
};

// From prefill.

// What the claim's offer holds.
struct Offered {
  ClaimId claim = 0;
  std::int64_t lease_ms = 0;
  Terms terms{};
  decltype(ScaleSet::values) scales{};  // Left out if they are the last ones that were sent.
};

// These ranges of a direct pull's payload are ready to be read.
struct Readable {
  ClaimId claim = 0;
  Tables blocks{};  // The offer's. Only in the first, and after it has grown.
  std::vector<PayloadRange> ranges{};
  std::int64_t placed_tokens = 0;  // Of a growing offer: those that its latest tables hold.
};

struct Confirmed {
  ClaimId claim = 0;
  std::int64_t bytes = 0;
};

// The claim will get no more bytes.
struct Refuse {
  ClaimId claim = 0;
  Error error{};
};

// A later version's message, which is ignored.
struct Unknown {};

using Message =
    std::variant<Unknown, Hello, Heartbeat, Goodbye, LinkAddress, UsePlan, Claim, Renew, Pull,
                 Release, Unclaim, Refuse, UseScales, ClaimById, Offered, Challenge, Proof,
                 Readable, Confirm, Confirmed, LinkLost, Relink, Resend, Fetch>;

std::string encode(const Message& message);
// Checks the form only; whether the values make sense is for the state machines to say.
Result<Message> decode(std::string_view text);

std::string json_version();

}  // namespace kvlane::protocol
