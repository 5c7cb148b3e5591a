#include "protocol/requests.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::protocol {
namespace {

constexpr std::int64_t kMaxReaders = 65536;

Result<PullSpec> make_claims(std::span<const std::string> texts, double timeout_seconds) {
  KVLANE_TRY(check_range("the number of tickets", std::ssize(texts), 1, kMaxRanks));
  PullSpec spec;
  KVLANE_ASSIGN(spec.timeout, to_duration("timeout_seconds", timeout_seconds));
  std::set<Incarnation> agents;
  for (const std::string& text : texts) {
    KVLANE_ASSIGN(Ticket ticket, Ticket::parse(text));
    if (!spec.tickets.empty() && ticket.request_id != spec.tickets[0].request_id) {
      return invalid("the tickets are of different requests, {} and {}",
                     quote(spec.tickets[0].request_id), quote(ticket.request_id));
    }
    if (!agents.insert(ticket.incarnation).second) {
      return invalid("two tickets are from the agent at {}; pass one for each prefill rank",
                     printable(ticket.address));
    }
    spec.tickets.push_back(std::move(ticket));
  }
  return spec;
}

}  // namespace

Result<Duration> to_duration(std::string_view what, double seconds) {
  const auto limit = std::chrono::duration<double>(kMaxDuration).count();
  if (std::isnan(seconds) || seconds <= 0 || seconds > limit) {
    return invalid("{} is {}; it must be above 0 and at most {}", what, seconds, limit);
  }
  return Duration(std::max(1LL, std::llround(seconds * 1000)));
}

Result<OfferSpec> make_offer(const LocalCache& cache, std::span<const std::int64_t> blocks,
                             std::int64_t num_tokens, const OfferOptions& options, OfferKey key) {
  KVLANE_TRY(check_range("readers", options.readers, 1, kMaxReaders));
  KVLANE_TRY(check_label("weights_version", options.weights_version));
  KVLANE_ASSIGN(BlockTable table, make_block_table(cache, blocks, {0, num_tokens}, Access::read));
  return OfferSpec{key, std::move(table), num_tokens, options.readers, options.weights_version};
}

Result<PullSpec> make_hold(std::span<const std::string> tickets, const HoldOptions& options) {
  KVLANE_ASSIGN(PullSpec spec, make_claims(tickets, options.timeout_seconds));
  spec.hold = true;
  return spec;
}

Result<PullSpec> make_pull(const LocalCache& cache, std::span<const std::string> tickets,
                           std::span<const std::int64_t> blocks, std::int64_t num_tokens,
                           const PullOptions& options) {
  KVLANE_ASSIGN(PullSpec spec, make_claims(tickets, options.timeout_seconds));
  KVLANE_TRY(check_label("weights_version", options.weights_version));
  spec.tokens = {options.skip_tokens, num_tokens};
  spec.weights_version = options.weights_version;
  KVLANE_ASSIGN(spec.blocks, make_block_table(cache, blocks, spec.tokens, Access::write));
  return spec;
}

}  // namespace kvlane::protocol
