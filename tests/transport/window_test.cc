#include "transport/window.h"

#include <deque>

#include <gtest/gtest.h>

namespace kvlane::transport {
namespace {

using namespace std::chrono_literals;
using Clock = Window::Clock;

// A sender that always has more, on a path that takes `each` for a chunk and `trip` there and back.
struct Path {
  // Returns the share of the path's rate that it got.
  double run(Clock::duration time) {
    const auto end = now + time;
    std::int64_t chunks = 0;
    for (; now < end; ++chunks, flying.pop_front()) {
      while (flying.size() < window.size()) {
        busy_until = std::max(busy_until, now) + each;
        flying.emplace_back(busy_until + trip, window.sent(now));
      }
      largest = std::max(largest, flying.size());
      now = std::max(now, flying.front().first);
      window.delivered(now, flying.front().second);
    }
    return chunks * each / std::chrono::duration<double>(time);
  }

  Clock::duration each;
  Clock::duration trip;
  Window window{1000};
  Clock::time_point now{1h};
  Clock::time_point busy_until{};
  std::size_t largest = 0;
  std::deque<std::pair<Clock::time_point, Window::Mark>> flying{};
};

TEST(Window, FillsALongPathWithinASecondAndQueuesOneRoundTrip) {
  Path path{.each = 500us, .trip = 40ms};
  path.run(1s);
  EXPECT_GT(path.run(60s), 0.98);
  EXPECT_NEAR(static_cast<double>(path.largest), 2 * 81, 4);
}

TEST(Window, StaysSmallOnAShortPathHoweverLongItIsBusy) {
  Path path{.each = 200us, .trip = 100us};
  EXPECT_GT(path.run(100s), 0.99);
  EXPECT_EQ(path.largest, 8U);
}

TEST(Window, FollowsAPathThatChangesAndKeepsToItsBound) {
  Path path{.each = 500us, .trip = 100us};
  path.run(5s);
  path.trip = 100ms;
  path.run(12s);
  EXPECT_GT(path.run(5s), 0.95);
  path.trip = 1s;
  path.run(25s);
  EXPECT_EQ(path.largest, 1000U);
  path.trip = 100us;
  path.run(25s);
  EXPECT_LE(path.window.size(), 8U);
}

}  // namespace
}  // namespace kvlane::transport
