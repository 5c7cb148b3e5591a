// The links of one connection, and whether they deliver.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kvlane/result.h"
#include "protocol/ids.h"
#include "protocol/message.h"

namespace kvlane::protocol {

class Links {
 public:
  [[nodiscard]] bool opened() const { return !links_.empty(); }
  void open(std::int64_t count) { links_.resize(count); }
  // The peer has told that link's address. False if the links have failed meanwhile.
  Result<bool> connect(std::int64_t index);
  // They fail together. Returns whether this is news.
  bool fail();

  // That have passed this end. A chunk that was counted and won't be sent is -1.
  void count_chunks(std::int64_t index, std::int64_t chunks);
  void begin_read(Time now, std::int64_t index);
  void end_read(Time now, std::int64_t index);
  // The earliest time since which a link has had reads, and has ended none.
  [[nodiscard]] std::optional<Time> reading_since() const;

  // On prefill. `backlog` says that more chunks may be waiting for a link.
  [[nodiscard]] Heartbeat report(bool backlog) const;
  // On decode: whether one link, or all together, has owed something and delivered nothing for
  // that long.
  bool are_mute(Time now, const Heartbeat& report, Duration patience);

 private:
  struct Account {
    bool is_overdue(Time now, std::int64_t sent, Duration patience);

    std::int64_t chunks = 0;
    std::int64_t reads = 0;  // That have begun and not ended.
    std::optional<Time> owes_since{};
  };
  struct Link {
    bool connected = false;
    Account account{};
    Time read_at{};  // When its last read ended, or the first of those now running began.
  };

  std::vector<Link> links_;
  Account total_;
  bool failed_ = false;
};

}  // namespace kvlane::protocol
