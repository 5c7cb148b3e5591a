// Agent::offer_weights.
#include <shared_mutex>

#include "agent/agent_core.h"
#include "core/error.h"
#include "core/random.h"
#include "feed/holdings.h"
#include "protocol/requests.h"
#include "weights/store/shard_state.h"

namespace kvlane {
namespace {

struct Lent {
  std::shared_ptr<feed::Holdings> holdings;
  std::shared_ptr<const void> loan{};
};

// A call that starts nothing counts as a failed offer too.
Result<Offer> offer_holdings(AgentCore& core, std::string_view version,
                             const OfferWeightsOptions& options,
                             const std::function<Result<Lent>()>& lend) {
  KVLANE_TRY(core.check_process());
  const auto start = [&]() -> Result<Handle> {
    KVLANE_ASSIGN(Lent lent, lend());
    KVLANE_ASSIGN(auto spec, protocol::make_weights_offer(version, lent.holdings,
                                                          lent.holdings->catalog_bytes(), options,
                                                          {secure_random(), secure_random()}));
    KVLANE_TRY(wait_for(lent.holdings->gpu(), options.after));
    return core.offer_weights(std::move(spec), std::move(lent.loan));
  };
  const Result<Handle> handle = start();
  if (handle) return handle->as<Offer>();
  core.metrics().refused(RequestKind::offer, handle.error().kind);
  return handle.error();
}

}  // namespace

Result<Offer> Agent::offer_weights(std::string_view version,
                                   const std::map<std::string, Slice>& tensors,
                                   const OfferWeightsOptions& options) {
  return offer_holdings(*core_, version, options, [&]() -> Result<Lent> {
    KVLANE_ASSIGN(auto holdings, feed::Holdings::of(tensors, options.previous));
    return Lent{std::move(holdings)};
  });
}

Result<Offer> Agent::offer_weights(std::string_view version, const Shard& shard,
                                   const OfferWeightsOptions& options) {
  return offer_holdings(*core_, version, options, [&]() -> Result<Lent> {
    if (options.previous) return invalid("a shard is offered without a previous version");
    KVLANE_ASSIGN(auto state, weights::ShardState::lend(shard));
    KVLANE_ASSIGN(auto holdings, feed::Holdings::of(weights::ShardState::share(shard)));
    return Lent{std::move(holdings), std::move(state)};
  });
}

}  // namespace kvlane
