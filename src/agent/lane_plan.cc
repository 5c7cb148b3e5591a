#include "agent/lane_plan.h"

#include <algorithm>
#include <cmath>

#include "core/numbers.h"

namespace kvlane {

LanePlan LanePlan::of(std::span<const transport::Card> cards, bool gpu, int cores,
                      std::optional<std::int64_t> lanes) {
  // About what one core gathers or inserts.
  constexpr double kLaneGigabits = 100;
  const std::int64_t count = std::ssize(cards);
  if (lanes) return {*lanes, count};
  const double fastest = std::ranges::max(cards, {}, &transport::Card::gigabits).gigabits;
  const auto wanted = gpu ? 1 : static_cast<std::int64_t>(std::ceil(fastest / kLaneGigabits));
  // Beyond one for each card, they take at most a quarter of the cores.
  const std::int64_t each = std::max<std::int64_t>(1, std::min(wanted, cores / 4 / count));
  return {std::min({count * each, std::int64_t{cores}, kMaxLanes}), count};
}

std::int64_t LanePlan::lanes_per_card() const { return divide_up(lanes, cards); }

std::size_t LanePlan::lane_of(protocol::LinkId link, std::int64_t shared_cards) const {
  const std::int64_t card = link.index % shared_cards;
  if (lanes <= cards) return card % lanes;
  const std::uint64_t serving = divide_up(lanes - card, cards);
  return card + cards * ((link.index / shared_cards + link.peer) % serving);
}

}  // namespace kvlane
