#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "kvlane/result.h"
#include "protocol/ids.h"
#include "protocol/secret.h"
#include "protocol/terms.h"

namespace kvlane::protocol {

inline constexpr std::size_t kMaxTicketBytes = 4096;

// All that decode needs to find one offer and keep it alive.
struct Ticket {
  // With a secret, the ticket must be signed with it; without one, it must not be signed.
  static Result<Ticket> parse(std::string_view text, const Secret& secret = {});
  [[nodiscard]] std::string format(const Secret& secret = {}) const;

  std::string address{};
  Incarnation incarnation = 0;
  Serial offer = 0;
  Nonce nonce{};
  Duration lease{};
  std::string request_id{};
  Terms terms{};
  OfferKey key{};                  // Of the text that it was parsed from.
  std::int64_t catalog_bytes = 0;  // Above 0 for an offer of weights, whose version is request_id.
};

}  // namespace kvlane::protocol
