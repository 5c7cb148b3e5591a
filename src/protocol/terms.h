// What an offer holds. It travels in the ticket, so that decode can compare its ranks' offers
// before it asks any of them for a byte.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "kvlane/result.h"

namespace kvlane::protocol {

using Digest = std::uint64_t;

// XXH3, or 0 for nothing.
Digest digest_of(std::string_view text);
Digest digest_of(std::span<const std::int64_t> token_ids);

struct Terms {
  // Fails unless the two can be ranks of one request.
  Result<> check_same_request(const Terms& other) const;

  std::int64_t num_tokens = 0;
  Digest weights_version = 0;
  Digest prompt = 0;
  Digest model = 0;
  std::int64_t layers = 1;   // On this rank, which is one of `tp_size` that hold them.
  std::int64_t tp_size = 1;  // Times cp_size.
  std::uint64_t scales = 0;  // A ScaleSet's id, which means something only to the offer's agent.

  friend bool operator==(const Terms&, const Terms&) = default;
};

}  // namespace kvlane::protocol
