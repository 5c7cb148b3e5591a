#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "kvlane/result.h"
#include "protocol/ids.h"
#include "protocol/terms.h"

namespace kvlane::protocol {

inline constexpr std::size_t kMaxTicketBytes = 4096;

// All that decode needs to find one offer and keep it alive.
struct Ticket {
  static Result<Ticket> parse(std::string_view text);
  [[nodiscard]] std::string format() const;

  std::string address{};
  Incarnation incarnation = 0;
  Serial offer = 0;
  OfferKey key{};
  Duration lease{};
  std::string request_id{};
  Terms terms{};

  friend bool operator==(const Ticket&, const Ticket&) = default;
};

}  // namespace kvlane::protocol
