#include "protocol/pull_request.h"

#include <algorithm>
#include <set>

#include "cache/supply.h"
#include "core/error.h"

namespace kvlane::protocol {
namespace {

// False while a hello may yet fill a gap.
Result<bool> find_needed_legs(std::vector<Leg>& legs, const Config& config, Peers& peers) {
  std::vector<const Plan*> plans;
  bool awaits_hello = false;
  for (Leg& leg : legs) {
    if (!leg.open) continue;
    const PrefillPeer& peer = *peers.prefill(leg.peer);
    if (!peer.binding.plan) return peer.blame(peer.binding.plan.error());
    awaits_hello |= *peer.binding.plan == nullptr;
    leg.needed = *peer.binding.plan != nullptr && !(*peer.binding.plan)->portions.empty();
    if (leg.needed) plans.push_back(peer.binding.plan->get());
  }
  const auto covered = check_coverage(config.cache->description, plans);
  if (covered || awaits_hello) return covered.has_value();
  const auto failed = std::ranges::find_if(legs, [](const Leg& leg) { return !!leg.error; });
  return failed == legs.end() ? covered.error() : *failed->error;
}

// Also of ranks that hold nothing for this one: their offers wait for its waiver.
Result<> check_no_rank_missing(const std::vector<Ticket>& tickets, std::int64_t total_layers) {
  double layers = 0;
  for (const Ticket& ticket : tickets) {
    layers += static_cast<double>(ticket.terms.layers) / static_cast<double>(ticket.terms.tp_size);
  }
  if (layers > static_cast<double>(total_layers) - 0.5 / kMaxRanks) return {};
  return invalid(
      "a rank's ticket is missing; pass one for each prefill rank, also for those that hold "
      "nothing for this one");
}

Result<SharedSelection> select(const PullSpec& spec, const Leg& leg, const Terms& terms,
                               const Config& config, Peers& peers) {
  PrefillPeer& peer = *peers.prefill(leg.peer);
  const Plan& plan = **peer.binding.plan;
  const CacheDescription& prefill = peer.hello->cache;
  KVLANE_TRY(plan.check_offered(prefill, terms.num_tokens, spec.tokens));
  KVLANE_ASSIGN(
      DecodeConversion decided,
      convert_on_decode(plan, {prefill, *leg.scales}, {config.cache->description, *spec.scales}));
  if (!decided.loss.empty()) {
    if (!config.allow_lossy || !peer.hello->allow_lossy) {
      return fail(ErrorKind::mismatch, "{} is lossy, and allow_lossy is off {}", decided.loss,
                  config.allow_lossy ? "there" : "here");
    }
    peers.warn_of_loss(peer, decided.loss);
  }
  return std::make_shared<const Selection>(*peer.binding.plan, *config.cache, spec.blocks,
                                           spec.tokens, std::move(decided.conversion));
}

}  // namespace

Result<bool> Leg::begin(PayloadRange range) {
  const auto [offset, length] = range;
  const Payload* payload = parcel ? static_cast<const Payload*>(parcel.get()) : selection.get();
  const bool inside = payload != nullptr && offset >= 0 && length > 0 &&
                      length <= payload->bytes() - offset && payload->align(offset) == offset &&
                      payload->align(offset + length) == offset + length;
  const auto added = inside ? begun.add(offset, offset + length) : Coverage::Added::partly;
  if (added != Coverage::Added::partly) return added == Coverage::Added::fresh;
  return misfit(range);
}

Error Leg::misfit(PayloadRange range) {
  return fail(ErrorKind::corrupt, "a chunk of {} bytes at offset {} doesn't fit the pull",
              range.bytes, range.offset);
}

void Route::add(LinkId link, const std::string& route) {
  if (links_.empty() || links_.begin()->first.peer == link.peer) links_.try_emplace(link, route);
}

std::string Route::text() const {
  std::string text;
  std::set<std::string_view> devices;
  const auto end_of_device = [](std::string_view route) {
    return std::min(route.size(), route.find(' ', route.find(' ') + 1));
  };
  for (const auto& [link, route] : links_) {
    const std::string_view device =
        std::string_view(route).substr(0, end_of_device(route)).substr(route.find(' ') + 1);
    if (!devices.insert(device).second) continue;
    text.insert(end_of_device(text), text.empty() ? route : fmt::format("+{}", device));
  }
  return text;
}

Result<bool> PullRequest::prepare(const Config& config, Peers& peers) {
  KVLANE_ASSIGN(const bool covered, find_needed_legs(legs, config, peers));
  const auto untold = [](const Leg& leg) { return leg.needed && leg.scales == nullptr; };
  if (!covered || std::ranges::any_of(legs, untold)) return false;

  const Terms& terms =
      spec.tickets[std::ranges::find(legs, true, &Leg::needed) - legs.begin()].terms;
  for (std::size_t i = 0; i < legs.size(); ++i) {
    if (legs[i].needed || !spec.by_id) KVLANE_TRY(terms.check_same_request(spec.tickets[i].terms));
  }
  const CacheDescription& cache = config.cache->description;
  if (!spec.by_id) KVLANE_TRY(check_no_rank_missing(spec.tickets, cache.total_layers));
  missing_by_layer.assign(cache.layers.size(), 0);
  for (Leg& leg : legs) {
    if (!leg.needed) continue;
    auto selected = select(spec, leg, terms, config, peers);
    if (!selected) return peers.prefill(leg.peer)->blame(selected.error());
    leg.selection = std::move(*selected);
    const Selection& payload = *leg.selection;
    leg.missing_bytes = payload.bytes();
    leg.needed = payload.bytes() != 0;  // A short request has no token for some pairs of ranks.
    for (std::size_t portion = 0; portion < payload.plan().portions.size(); ++portion) {
      missing_by_layer[payload.plan().portions[portion].layer - cache.first_layer] +=
          payload.start(portion + 1) - payload.start(portion);
    }
  }
  return true;
}

std::vector<std::int64_t> PullRequest::count(Leg& leg, std::int64_t offset, std::int64_t length,
                                             std::int64_t first_layer) {
  bytes += length;
  leg.missing_bytes -= length;
  std::vector<std::int64_t> completed;
  if (leg.parcel) return completed;
  const Selection& payload = *leg.selection;
  for (std::size_t portion = payload.portion_at(offset); payload.start(portion) < offset + length;
       ++portion) {
    const std::int64_t layer = payload.plan().portions[portion].layer - first_layer;
    missing_by_layer[layer] -= std::min(offset + length, payload.start(portion + 1)) -
                               std::max(offset, payload.start(portion));
    if (missing_by_layer[layer] == 0) completed.push_back(layer);
  }
  return completed;
}

}  // namespace kvlane::protocol
