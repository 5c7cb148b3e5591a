// Turns a caller's arguments into checked requests. It depends on no state, and so needs no lock.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "kvlane/agent.h"
#include "protocol/offers.h"
#include "protocol/pulls.h"

namespace kvlane::protocol {

// To the nearest millisecond, and at least one.
Result<Duration> to_duration(std::string_view what, double seconds);

Result<OfferSpec> make_offer(const LocalCache& cache, std::span<const std::int64_t> blocks,
                             std::int64_t num_tokens, const OfferOptions& options, OfferKey key);
Result<PullSpec> make_hold(std::span<const std::string> tickets, const HoldOptions& options);
Result<PullSpec> make_pull(const LocalCache& cache, std::span<const std::string> tickets,
                           std::span<const std::int64_t> blocks, std::int64_t num_tokens,
                           const PullOptions& options);

}  // namespace kvlane::protocol
