#include "transport/window.h"

#include <algorithm>
#include <utility>

#include "transport/transport.h"

namespace kvlane::transport {
namespace {

// A path may change. So this often the window shrinks for one round trip, which empties the queues
// that it has caused, and the round trip is measured anew.
constexpr std::chrono::seconds kPeriod{10};

}  // namespace

double Window::wanted() const { return 2 * seconds_ * std::max(per_second_, earlier_per_second_); }

std::size_t Window::size() const {
  if (draining_) return kWindowSlots / 2;
  return std::max(kWindowSlots,
                  static_cast<std::size_t>(std::min(wanted(), static_cast<double>(most_))));
}

Window::Mark Window::sent(Clock::time_point now) {
  if (now - period_began_ > kPeriod) {
    period_began_ = now;
    seconds_ = 0;
    earlier_per_second_ = std::exchange(per_second_, 0);
    draining_ = delivered_ != 0;
  }
  return {now, delivered_};
}

void Window::delivered(Clock::time_point now, const Mark& mark) {
  ++delivered_;
  if (now <= mark.at || (draining_ && mark.at <= period_began_)) return;
  draining_ = false;
  const double seconds = std::chrono::duration<double>(now - mark.at).count();
  seconds_ = seconds_ == 0 ? seconds : std::min(seconds_, seconds);
  per_second_ = std::max(per_second_, static_cast<double>(delivered_ - mark.delivered) / seconds);
}

}  // namespace kvlane::transport
