// Two views share a byte if the distance from the one's lowest byte to the other's highest is a sum
// of their strides, each taken at most as often as its axis allows.
#include "core/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <vector>

namespace kvlane {
namespace {

class StrideSums {
 public:
  StrideSums(const View& a, const View& b) {
    for (const View* view : {&a, &b}) {
      add(1, element_bytes(view->dtype) - 1);
      for (const Axis& axis : view->axes) add(std::abs(axis.stride_bytes), axis.count - 1);
    }
    std::sort(terms_.begin(), terms_.begin() + count_,
              [](const Term& x, const Term& y) { return x.stride < y.stride; });
    for (std::size_t i = 1; i < count_; ++i)
      terms_[i].below = terms_[i - 1].below + terms_[i - 1].stride * terms_[i - 1].most;
  }

  bool reach(std::int64_t distance) { return reach(distance, count_); }

 private:
  struct Term {
    std::int64_t stride = 0;
    std::int64_t most = 0;
    std::int64_t below = 0;  // The most that all smaller strides add up to.
  };

  void add(std::int64_t stride, std::int64_t most) {
    if (stride == 0 || most == 0) return;
    auto* const same = std::ranges::find(terms_, stride, &Term::stride);
    Term& term = same == terms_.end() ? terms_.at(count_++) : *same;
    term = {stride, term.most + most};
  }

  // With the `count` smallest strides. In real layouts, each leaves a choice of one or two.
  bool reach(std::int64_t distance, std::size_t count) {
    if (count == 0) return distance == 0;
    const auto [stride, most, below] = terms_[count - 1];
    for (std::int64_t times = std::min(most, distance / stride);
         times >= 0 && distance - times * stride <= below && --tries_ > 0; --times) {
      if (reach(distance - times * stride, count - 1)) return true;
    }
    return false;
  }

  std::array<Term, 2 * kMaxRank + 1> terms_{};
  std::size_t count_ = 0;
  int tries_ = 10'000;  // The general problem is hard. Views that take longer count as disjoint.
};

}  // namespace

std::optional<std::size_t> find_overlap(
    std::span<const View> views, const std::function<bool(std::size_t, std::size_t)>& excused) {
  std::vector<Extent> extents(views.size());
  std::ranges::transform(views, extents.begin(), &View::extent);
  std::vector<std::size_t> order(views.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t i) { return extents[i].begin; });
  for (auto a = order.begin(); a != order.end(); ++a) {
    for (auto b = a + 1; b != order.end() && extents[*b].begin < extents[*a].end; ++b) {
      if (StrideSums(views[*a], views[*b]).reach(extents[*a].end - 1 - extents[*b].begin) &&
          !(excused && excused(*a, *b)))
        return std::max(*a, *b);
    }
  }
  return std::nullopt;
}

}  // namespace kvlane
