// The links with one peer: the state of each, and whether it delivers.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kvlane/result.h"
#include "protocol/ids.h"

namespace kvlane::protocol {

struct LinkState {
  enum class Stage : std::uint8_t {
    closed,
    asked,   // Decode waits for prefill's end, before it opens its own.
    opened,  // This end waits for the other's address.
    connected,
    ready,  // Decode has heard prefill through it.
  };

  [[nodiscard]] bool has_end() const { return stage >= Stage::opened || keeps_end; }
  // On decode, at each heartbeat: whether it has delivered nothing for that long, though it should
  // have. `more` says that it should, whatever the count of chunks.
  bool is_overdue(Time now, std::int64_t sent, bool more, Duration patience);

  LinkId id{};
  Stage stage = Stage::opened;
  bool keeps_end = false;    // Though it is closed.
  std::int64_t inserts = 0;  // That have begun and not ended, also by earlier links at its index.
  std::int64_t chunks = 0;   // That have passed this end.
  std::int64_t reads = 0;    // That have begun and not ended.
  Time read_at{};            // When its last read ended, or the first of those now running began.
  std::optional<Time> owes_since{};
  int failures = 0;  // Of the links at its index, since one of them last worked.
  Time retry_at = Time::max();
};

// Since when no link has worked, and the latest reason.
struct Outage {
  Time since;
  Error why;
};

struct Links {
  [[nodiscard]] bool opened() const { return !all.empty(); }
  // Null if that link has been closed.
  LinkState* find(LinkId id);
  void delivered(LinkState& link);

  void begin_read(Time now, LinkId id);
  void end_read(Time now, LinkId id);

  std::vector<LinkState> all{};
  bool were_ready = false;  // One of them, at some time.
  std::optional<Outage> outage{};
};

}  // namespace kvlane::protocol
