// Simulated time, and the one source of chance. The same seed gives the same run.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>

#include <fmt/core.h>

namespace kvlane::simulation {

using Ms = std::int64_t;

// Ends the run.
inline void require(bool promise_kept, const char* otherwise) {
  if (!promise_kept) throw std::logic_error(otherwise);
}

class Schedule {
 public:
  Schedule(std::uint64_t seed, bool traced) : random_(seed), traced_(traced) {}

  [[nodiscard]] Ms now() const { return now_; }
  // Events of one instant happen in the order in which they were made.
  void at(Ms time, std::function<void()> event) { events_.emplace(time, std::move(event)); }
  void after(Ms delay, std::function<void()> event) { at(now_ + delay, std::move(event)); }

  void run_for(Ms time) {
    const Ms end = now_ + time;
    while (!events_.empty() && events_.begin()->first <= end) {
      const auto event = events_.extract(events_.begin());
      now_ = event.key();
      event.mapped()();
    }
    now_ = end;
  }

  std::int64_t between(std::int64_t least, std::int64_t most) {
    return least + static_cast<std::int64_t>(random_() % (most - least + 1));
  }
  bool percent(std::int64_t chance) { return between(0, 99) < chance; }
  auto& pick(auto& items) { return items[between(0, std::ssize(items) - 1)]; }

  // `describe` is called only when a run is traced.
  void trace(const auto& describe) const {
    if (traced_) fmt::print("{:5} ms  {}\n", now_, describe());
  }

 private:
  std::mt19937_64 random_;
  bool traced_;
  Ms now_ = 0;
  std::multimap<Ms, std::function<void()>> events_;
};

}  // namespace kvlane::simulation
