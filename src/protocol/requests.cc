#include "protocol/requests.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::protocol {
namespace {

constexpr std::int64_t kMaxReaders = 65536;

Result<> check_has_cache(const LocalCache& cache) {
  if (!cache.views.empty()) return {};
  return invalid("the agent has no cache, so it moves only weights");
}

Result<PullSpec> make_claims(std::span<const std::string> texts, double timeout_seconds,
                             const Secret& secret) {
  KVLANE_TRY(check_range("the number of tickets", std::ssize(texts), 1, kMaxRanks));
  PullSpec spec;
  KVLANE_ASSIGN(spec.timeout, to_duration("timeout_seconds", timeout_seconds));
  std::set<std::pair<Incarnation, Serial>> agents;  // One may make several offers of weights.
  for (const std::string& text : texts) {
    KVLANE_ASSIGN(Ticket ticket, Ticket::parse(text, secret));
    if (!spec.tickets.empty() && ticket.request_id != spec.tickets[0].request_id) {
      if (ticket.catalog_bytes != 0 && spec.tickets[0].catalog_bytes != 0) {
        return fail(ErrorKind::mismatch, "the tickets are of different versions, {} and {}",
                    quote(spec.tickets[0].request_id), quote(ticket.request_id));
      }
      return invalid("the tickets are of different requests, {} and {}",
                     quote(spec.tickets[0].request_id), quote(ticket.request_id));
    }
    if (!agents.emplace(ticket.incarnation, ticket.catalog_bytes == 0 ? 0 : ticket.offer).second) {
      return invalid("two tickets are from the agent at {}; pass one for each {}rank",
                     printable(ticket.address), ticket.catalog_bytes == 0 ? "prefill " : "");
    }
    spec.tickets.push_back(std::move(ticket));
  }
  return spec;
}

Result<PullSpec> make_claims_by_id(std::string_view request_id,
                                   std::span<const std::string> addresses, double timeout_seconds) {
  KVLANE_TRY(check_label("request_id", request_id));
  KVLANE_TRY(check_range("the number of peers", std::ssize(addresses), 1, kMaxRanks));
  PullSpec spec{.by_id = true};
  KVLANE_ASSIGN(spec.timeout, to_duration("timeout_seconds", timeout_seconds));
  std::set<std::string_view> seen;
  for (const std::string& address : addresses) {
    if (!seen.insert(address).second) return invalid("peer {} is named twice", printable(address));
    spec.tickets.push_back({.address = address,
                            .lease = kMaxDuration,
                            .request_id = std::string(request_id),
                            .key = strong_digest(fmt::format("{} {}", address, request_id))});
  }
  return spec;
}

// The first `num_tokens`, or none.
Result<std::span<const std::int64_t>> prompt_of(const std::vector<std::int64_t>& token_ids,
                                                std::int64_t num_tokens) {
  if (token_ids.empty()) return std::span(token_ids);
  if (std::ssize(token_ids) >= num_tokens) return std::span(token_ids).first(num_tokens);
  return invalid("token_ids has {} ids, fewer than num_tokens, {}", token_ids.size(), num_tokens);
}

Result<PullSpec> add_target(PullSpec spec, const LocalCache& cache, const BlockTables& blocks,
                            std::int64_t num_tokens, const PullOptions& options) {
  KVLANE_TRY(check_label("weights_version", options.weights_version));
  spec.tokens = {options.skip_tokens, num_tokens};
  if (num_tokens != 0) {
    KVLANE_TRY(check_has_cache(cache));
    if (spec.tickets.front().catalog_bytes != 0)
      return invalid("the tickets are of weights; give them to an update's pull");
  }
  spec.weights_version = options.weights_version;
  KVLANE_ASSIGN(spec.blocks, make_tables(cache, blocks, spec.tokens, Access::write));
  KVLANE_ASSIGN(const auto prompt, prompt_of(options.token_ids, num_tokens));
  spec.prompt = digest_of(prompt);
  spec.scales = cache.scales->get();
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

Result<OfferSpec> make_offer(const LocalCache& cache, std::string_view request_id,
                             const BlockTables& blocks, std::int64_t num_tokens,
                             const OfferOptions& options, Nonce nonce) {
  KVLANE_TRY(check_has_cache(cache));
  KVLANE_TRY(check_label("request_id", request_id));
  KVLANE_TRY(check_range("readers", options.readers, 1, kMaxReaders));
  KVLANE_TRY(check_label("weights_version", options.weights_version));
  if (options.growing &&
      !std::ranges::all_of(blocks.groups, [](auto list) { return list.empty(); }))
    return invalid("a growing offer begins without blocks; pass them to mark_ready");
  KVLANE_ASSIGN(SharedTables tables, make_tables(cache, blocks, {0, num_tokens}, Access::read,
                                                 options.growing ? 0 : kMaxTokens));
  KVLANE_ASSIGN(const Duration lease, options.lease_seconds
                                          ? to_duration("lease_seconds", *options.lease_seconds)
                                          : Duration());
  KVLANE_ASSIGN(const auto prompt, prompt_of(options.token_ids, num_tokens));
  const SharedScales scales = cache.scales->get();
  return OfferSpec{
      .nonce = nonce,
      .blocks = std::move(tables),
      .terms = {num_tokens, digest_of(options.weights_version), digest_of(prompt),
                digest_of(cache.description.model), std::ssize(cache.description.layers),
                cache.description.ranks(), scales->id},
      .readers = options.readers,
      .weights_version = options.weights_version,
      .token_ids = {prompt.begin(), prompt.end()},
      .scales = scales,
      .ready = options.ready && !options.growing,
      .by_id = options.by_id,
      .request_id = std::string(request_id),
      .growing = options.growing,
      .lease = lease};
}

Result<OfferSpec> make_weights_offer(std::string_view version, std::shared_ptr<const Holder> holder,
                                     std::int64_t catalog_bytes, const OfferWeightsOptions& options,
                                     Nonce nonce) {
  KVLANE_TRY(check_label("version", version));
  KVLANE_TRY(check_range("readers", options.readers.value_or(1), 1, kMaxReaders));
  OfferSpec spec{.nonce = nonce,
                 .readers = options.readers.value_or(kAnyReaders),
                 .request_id = std::string(version),
                 .holder = std::move(holder),
                 .catalog_bytes = catalog_bytes};
  if (options.timeout_seconds) {
    KVLANE_ASSIGN(spec.timeout, to_duration("timeout_seconds", *options.timeout_seconds));
  }
  return spec;
}

Result<PullSpec> make_weights_pull(std::string_view version, std::span<const std::string> tickets,
                                   Reader reader, double timeout_seconds, const Secret& secret) {
  KVLANE_TRY(check_range("the number of ranks", reader.ranks, 1, kMaxRanks));
  KVLANE_TRY(check_range("the rank", reader.rank, 0, reader.ranks - 1));
  KVLANE_ASSIGN(PullSpec spec, make_claims(tickets, timeout_seconds, secret));
  if (std::ranges::count(spec.tickets, 0, &Ticket::catalog_bytes) != 0)
    return invalid("a ticket is of KV; pass those of offer_weights");
  if (spec.tickets.front().request_id != version) {
    return fail(ErrorKind::mismatch, "the tickets are of version {}, and the update is to {}",
                quote(spec.tickets.front().request_id), quote(version));
  }
  spec.hold = true;
  spec.reader = reader;
  return spec;
}

PullSpec make_fetch(const Ticket& ticket, FetchSpec fetch) {
  return {.tickets = {ticket}, .timeout = kMaxDuration, .fetch = std::move(fetch)};
}

Result<PullSpec> make_hold(std::span<const std::string> tickets, const HoldOptions& options,
                           const Secret& secret) {
  KVLANE_ASSIGN(PullSpec spec, make_claims(tickets, options.timeout_seconds, secret));
  spec.hold = true;
  return spec;
}

Result<PullSpec> make_hold_by_id(std::string_view request_id,
                                 std::span<const std::string> addresses,
                                 const HoldOptions& options) {
  KVLANE_ASSIGN(PullSpec spec, make_claims_by_id(request_id, addresses, options.timeout_seconds));
  spec.hold = true;
  return spec;
}

Result<PullSpec> make_pull(const LocalCache& cache, std::span<const std::string> tickets,
                           const BlockTables& blocks, std::int64_t num_tokens,
                           const PullOptions& options, const Secret& secret) {
  KVLANE_ASSIGN(PullSpec spec, make_claims(tickets, options.timeout_seconds, secret));
  return add_target(std::move(spec), cache, blocks, num_tokens, options);
}

Result<PullSpec> make_pull_by_id(const LocalCache& cache, std::string_view request_id,
                                 std::span<const std::string> addresses, const BlockTables& blocks,
                                 std::int64_t num_tokens, const PullOptions& options) {
  KVLANE_ASSIGN(PullSpec spec, make_claims_by_id(request_id, addresses, options.timeout_seconds));
  if (options.offer_timeout_seconds) {
    KVLANE_ASSIGN(spec.offer_timeout,
                  to_duration("offer_timeout_seconds", *options.offer_timeout_seconds));
  }
  return add_target(std::move(spec), cache, blocks, num_tokens, options);
}

}  // namespace kvlane::protocol
