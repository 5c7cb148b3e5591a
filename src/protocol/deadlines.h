#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <unordered_map>
#include <utility>

#include "protocol/ids.h"

namespace kvlane::protocol {

// At most one time for each id, earliest first.
class Deadlines {
 public:
  void set(std::uint64_t id, Time time) {
    clear(id);
    times_[id] = time;
    queue_.emplace(time, id);
  }

  void clear(std::uint64_t id) {
    if (auto entry = times_.extract(id)) queue_.erase({entry.mapped(), id});
  }

  // Time::max() if there is none.
  [[nodiscard]] Time next() const { return queue_.empty() ? Time::max() : queue_.begin()->first; }

  // Removes and returns an id whose time has come.
  std::optional<std::uint64_t> pop_due(Time now) {
    if (next() > now) return std::nullopt;
    const std::uint64_t id = queue_.begin()->second;
    clear(id);
    return id;
  }

 private:
  std::unordered_map<std::uint64_t, Time> times_;
  std::set<std::pair<Time, std::uint64_t>> queue_;
};

}  // namespace kvlane::protocol
