// How many lanes an agent has, which card each serves, and which lane a link gets.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "protocol/ids.h"
#include "transport/cards.h"

namespace kvlane {

inline constexpr std::int64_t kMaxLanes = 64;

struct LanePlan {
  // Without `lanes`: one for each card, or more where the CPU does the copying for a fast card.
  static LanePlan of(std::span<const transport::Card> cards, bool gpu, int cores,
                     std::optional<std::int64_t> lanes);

  [[nodiscard]] std::int64_t lanes_per_card() const;
  // With fewer lanes than cards, a lane also serves later ones.
  [[nodiscard]] std::size_t card_of(std::int64_t lane) const { return lane % cards; }
  // For a peer with which the first `shared_cards` are in use. Peers start on different lanes.
  [[nodiscard]] std::size_t lane_of(protocol::LinkId link, std::int64_t shared_cards) const;

  std::int64_t lanes = 1;
  std::int64_t cards = 1;
};

}  // namespace kvlane
