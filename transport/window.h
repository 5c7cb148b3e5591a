// How many chunks or reads a link keeps in flight: twice what it delivers in its shortest round
// trip. While the window is what limits the rate, that doubles it in each round trip.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace kvlane::transport {

class Window {
 public:
  using Clock = std::chrono::steady_clock;

  // The state of things when one chunk left.
  struct Mark {
    Clock::time_point at{};
    std::uint64_t delivered = 0;
  };

  explicit Window(std::size_t most) : most_(most) {}

  [[nodiscard]] std::size_t size() const;
  // The size, if there were neither a least nor a most.
  [[nodiscard]] double wanted() const;
  Mark sent(Clock::time_point now);
  void delivered(Clock::time_point now, const Mark& mark);

 private:
  std::size_t most_;
  std::uint64_t delivered_ = 0;
  Clock::time_point period_began_{};
  bool draining_ = false;
  // Of this period. The round trip is 0 until one has been seen.
  double seconds_ = 0;
  double per_second_ = 0;
  double earlier_per_second_ = 0;
};

}  // namespace kvlane::transport
