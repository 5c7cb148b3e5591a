// Turns a caller's arguments into checked requests. It needs no lock of the agent's.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "kvlane/agent.h"
#include "protocol/admission.h"
#include "protocol/pull_request.h"

namespace kvlane::protocol {

// To the nearest millisecond, and at least one.
Result<Duration> to_duration(std::string_view what, double seconds);

Result<OfferSpec> make_offer(const LocalCache& cache, std::string_view request_id,
                             const BlockTables& blocks, std::int64_t num_tokens,
                             const OfferOptions& options, Nonce nonce);
Result<PullSpec> make_hold(std::span<const std::string> tickets, const HoldOptions& options,
                           const Secret& secret = {});
Result<PullSpec> make_pull(const LocalCache& cache, std::span<const std::string> tickets,
                           const BlockTables& blocks, std::int64_t num_tokens,
                           const PullOptions& options, const Secret& secret = {});
// Without `readers` it stands until it is ended.
Result<OfferSpec> make_weights_offer(std::string_view version, std::shared_ptr<const Holder> holder,
                                     std::int64_t catalog_bytes, const OfferWeightsOptions& options,
                                     Nonce nonce);
Result<PullSpec> make_weights_pull(std::string_view version, std::span<const std::string> tickets,
                                   Reader reader, double timeout_seconds,
                                   const Secret& secret = {});
PullSpec make_fetch(const Ticket& ticket, FetchSpec fetch);
// The caller has checked that the addresses may be dialed.
Result<PullSpec> make_hold_by_id(std::string_view request_id,
                                 std::span<const std::string> addresses,
                                 const HoldOptions& options);
Result<PullSpec> make_pull_by_id(const LocalCache& cache, std::string_view request_id,
                                 std::span<const std::string> addresses, const BlockTables& blocks,
                                 std::int64_t num_tokens, const PullOptions& options);

}  // namespace kvlane::protocol
