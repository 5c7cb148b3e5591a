// What the state machines ask of the world, to be done in order.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "cache/selection.h"
#include "kvlane/result.h"
#include "protocol/channel.h"
#include "protocol/ids.h"
#include "protocol/message.h"

namespace kvlane::protocol {

// Open a control connection. Messages may be sent at once, and wait for it.
struct Dial {
  SocketId socket;
  std::string address;
  Incarnation incarnation;             // 0: whichever agent is there.
  std::optional<std::int64_t> card{};  // To leave by, whatever the routes say.
};

struct Send {
  SocketId socket;
  Message message;
};

// Deliver what was sent, if that can be done soon, and close the connection.
struct HangUp {
  SocketId socket;
  std::optional<Error> reason{};  // Unless the connection never carried a peer's requests.
};

// Answered by Node::link_opened or link_failed.
struct OpenLink {
  LinkId link;
  bool sender;
  ChannelTerms terms;
};

// With `source`, it is answered by Node::source_opened or link_failed.
struct ConnectLink {
  LinkId link;
  std::string address;
  std::optional<CacheDescription> source{};  // Prefill's, if decode is to open its pool.
  Placement placement{};
};

// Nothing more is heard of it, but that its permits come back.
struct CloseLink {
  LinkId link;
};

// There are permits to be had for this peer's links again.
struct WakeLinks {
  PeerId peer;
};

// These layers of a pull, counted from the cache's first, are written and verified.
struct Arrived {
  Serial request;
  std::vector<std::int64_t> layers;
};

// A peer has read so many more bytes of this cache by itself.
struct Served {
  std::int64_t bytes;
};

// Something goes on after a loss.
struct Resumed {
  enum class What : std::uint8_t { connection, link, pull };

  What what;
};

struct Warn {
  std::string text;
};

// Exactly once for each request, and only when nothing touches its blocks any more.
struct End {
  Serial request;
  Result<> outcome;
  std::int64_t bytes = 0;
  std::string route{};
  bool lapsed = false;  // It is an offer whose own lease ran out.
};

using Action = std::variant<Dial, Send, HangUp, OpenLink, ConnectLink, CloseLink, WakeLinks,
                            Arrived, Served, Resumed, Warn, End>;
using Actions = std::vector<Action>;

// A range of one claim's payload.
struct ChunkRange {
  Incarnation claimant = 0;
  ClaimId claim = 0;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;

  friend bool operator==(const ChunkRange&, const ChunkRange&) = default;
};

// What a link asks a permit for: any work of at most so many bytes, or a chunk that has arrived.
using Wanted = std::variant<std::int64_t, ChunkRange>;

// Permission to read or write a range of a payload. Its request can't end until it is given back.
struct Permit {
  enum class Kind : std::uint8_t { gather, insert, read };

  Kind kind;
  Serial request;
  LinkId link;
  ChunkRange range;
  SharedSelection selection;
  SharedSelection source{};  // Of a read: the payload in prefill's cache.
  SharedParcel parcel{};     // Of weights, in place of `selection`.
};

}  // namespace kvlane::protocol
