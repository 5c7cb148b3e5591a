// What a node knows of one peer: their connection, the binding of their caches, and their links.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "protocol/channel.h"
#include "protocol/links.h"
#include "protocol/session.h"

namespace kvlane::protocol {

// Of a HOST:PORT.
inline std::string_view host_of(std::string_view address) {
  return address.substr(0, address.rfind(':'));
}

// A peer whose connection was lost, and which may come back.
struct Absence {
  Error why;
  Time until;
  Time next_try;  // Of decode to dial again, or of prefill to probe.
  int tries = 0;
  Duration pause{};  // After a try that has failed.
};

// The hello and the heartbeat.
struct Connection {
  [[nodiscard]] Error blame(const Error& error) const { return error.within("peer " + address); }

  PeerId id = 0;
  std::string address{};
  std::optional<Hello> hello{};
  Time heard_at{};
  Time heartbeat_at = Time::max();
  SocketId socket = 0;  // While the peer is away: that of the present try, or 0.
  Session session{};
  std::int64_t attempt = 0;  // As in the latest Resumption.
  std::optional<Absence> away{};
};

// Pairs decode's cache with one that it pulls from.
struct PullBinding {
  Result<std::shared_ptr<const Plan>> plan{};  // Null until the hello.
  SharedScales offered_scales{};               // Those that prefill last told of.
  std::uint64_t sent_scales = 0;               // The id of those that it was last told.
  std::optional<Result<Source>> source{};      // Unset until a link has tried to open it.
  std::optional<Placement> placement{};        // As its first link has told it.
  bool sent_plan = false;
  bool worth_reading = false;
  bool warned_of_loss = false;
  bool warned_of_packing = false;
};

// Pairs prefill's cache with one that pulls from it, as decode has asked.
struct OfferBinding {
  std::shared_ptr<const Plan> plan{};
  UseScales wire_scales{};
};

struct Peer : Connection {
  bool one_link = false;  // It came when Config::striped_peers was reached.
  ChannelTerms terms{};   // From the hello on.
  Duration lease{};       // Prefill's, which bounds how long either side waits for a loss to pass.
  Links links{};
};

// Decode's end of a connection, which it has dialed.
struct PrefillPeer : Peer {
  Incarnation wanted_incarnation = 0;  // 0: whichever agent is there.
  std::optional<std::int64_t> card{};  // That its latest connection was bound to.
  PullBinding binding{};
  std::deque<ClaimId> turns{};  // Claims that may have something to read.
  std::set<Serial> draining{};  // Requests that are over, but had reads.
};

// Prefill's end.
struct DecodePeer : Peer {
  std::string probed_at{};  // Where its own agent listens.
  OfferBinding binding{};
  bool backlog = false;  // There may be chunks for it that wait for a link.
};

}  // namespace kvlane::protocol
