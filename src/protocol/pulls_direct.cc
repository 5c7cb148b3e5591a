// The half of Pulls that serves the direct path: grants, reads and their confirmation.
#include <algorithm>

#include "cache/placement.h"
#include "core/error.h"
#include "protocol/pulls.h"

namespace kvlane::protocol {
namespace {

// A read can't be taken back. If a request has ended but for its reads, a link with that peer
// that completes none for this long is given up, which ends them.
constexpr Duration kStallTime{1000};

// A copy from a mapping doesn't. It may wait for a busy GPU, which giving up a link wouldn't end.
bool takes_a_link(const PrefillPeer& peer) { return !(*peer.binding.source)->mapped; }

}  // namespace

bool Pulls::goes_direct(const Leg& leg, PrefillPeer& peer) {
  const PullBinding& binding = peer.binding;
  const bool converts = leg.selection->converts() || (*binding.plan)->narrows(peer.hello->cache);
  const PullPath path =
      choose_path(peer.terms, binding.source.value_or(Source()), binding.worth_reading, converts);
  if (!path.why_not.empty()) peers_.warn_of_packing(peer, path.why_not);
  return path.direct;
}

Result<> Pulls::take_tables(const Request& request, Leg& leg, const PrefillPeer& peer,
                            Tables tables) {
  const LocalCache& source = *(*peer.binding.source)->cache;
  KVLANE_TRY(check_peer_tables(source, tables, request.spec.tokens));
  auto blocks = std::make_shared<const Tables>(std::move(tables));
  if (leg.inflow) {
    leg.inflow->move_to(source, std::move(blocks));
    return {};
  }
  // What prefill would do to the values before it sent them.
  const Plan& plan = **peer.binding.plan;
  Conversion conversion;
  if (plan.narrows(peer.hello->cache)) {
    conversion =
        convert_on_prefill(plan, {peer.hello->cache, *leg.scales},
                           scales_of(plan, {config_.cache->description, *request.spec.scales}));
  }
  leg.inflow.emplace(std::make_shared<const Selection>(
      *peer.binding.plan, source, std::move(blocks), request.spec.tokens, std::move(conversion)));
  return {};
}

void Pulls::on(PrefillPeer& peer, Readable message) {
  const auto [request, leg] = find_leg(peer.id, message.claim);
  if (request == nullptr || !leg->asked || !leg->direct) return;
  const auto grant = [&]() -> Result<> {
    if (!leg->inflow || message.placed_tokens > leg->inflow->placed_tokens) {
      KVLANE_TRY(take_tables(*request, *leg, peer, std::move(message.blocks)));
      leg->inflow->placed_tokens = message.placed_tokens;
    }
    for (const PayloadRange& range : message.ranges) {
      KVLANE_ASSIGN(const bool fresh, leg->begin(range));
      if (fresh) leg->inflow->grant(range);
    }
    return {};
  };
  if (const auto granted = grant(); !granted) {
    return finish(*request,
                  peer.blame(fail(ErrorKind::corrupt, "bad grant: {}", granted.error().message)));
  }
  give_turn(peer, *leg);
}

void Pulls::give_turn(PrefillPeer& peer, Leg& leg) {
  if (std::exchange(leg.inflow->has_turn, true)) return;
  peer.turns.push_back(leg.claim);
  actions_.emplace_back(WakeLinks{peer.id});
}

std::optional<Permit> Pulls::begin_read(Time now, PrefillPeer& peer, const LinkState& link,
                                        std::int64_t max_bytes) {
  if (peer.turns.empty() || (takes_a_link(peer) && link.stage != LinkState::Stage::ready))
    return std::nullopt;
  while (!peer.turns.empty()) {
    const ClaimId claim = peer.turns.front();
    peer.turns.pop_front();
    const auto [request, leg] = find_leg(peer.id, claim);
    if (request == nullptr) continue;
    const auto range = leg->inflow->take(max_bytes);
    leg->inflow->has_turn = range.has_value();
    if (!range) continue;
    peer.turns.push_back(claim);
    ++request->permits;
    ++leg->reads;
    if (takes_a_link(peer)) peer.links.begin_read(now, link.id);
    return Permit{Permit::Kind::read,
                  request->serial,
                  link.id,
                  {config_.incarnation, claim, range->offset, range->bytes},
                  leg->selection,
                  leg->inflow->source()};
  }
  return std::nullopt;
}

void Pulls::end_read(Time now, const Permit& permit, Leg& leg) {
  --leg.reads;
  PrefillPeer* peer = peers_.prefill(leg.peer);
  if (peer != nullptr && takes_a_link(*peer)) peer->links.end_read(now, permit.link);
}

void Pulls::ask_to_confirm(Leg& leg) {
  if (const auto bytes = leg.inflow->ask()) peers_.send(leg.peer, Confirm{leg.claim, *bytes});
}

void Pulls::on(const PrefillPeer& peer, const Confirmed& message) {
  const auto [request, leg] = find_leg(peer.id, message.claim);
  if (request == nullptr || !leg->inflow) return;
  const std::vector<PayloadRange> ranges = leg->inflow->confirm(message.bytes);
  ask_to_confirm(*leg);
  count(*request, *leg, ranges);
}

void Pulls::watch_links(const PrefillPeer& peer, Time after) {
  Time next = Time::max();
  for (const LinkState& link : peer.links.all) {
    const Time stalls_at = link.read_at + kStallTime;
    if (link.reads != 0 && stalls_at > after) next = std::min(next, stalls_at);
  }
  if (next != Time::max()) stalls_.set(peer.id, next);
}

void Pulls::watch_reads(const Request& request) {
  for (const Leg& leg : request.legs) {
    PrefillPeer* peer = peers_.prefill(leg.peer);
    if (leg.reads == 0 || peer == nullptr || !takes_a_link(*peer)) continue;
    peer->draining.insert(request.serial);
    watch_links(*peer, Time::min());
  }
}

std::vector<LinkId> Pulls::take_stalled(Time now) {
  std::vector<LinkId> stalled;
  while (const auto id = stalls_.pop_due(now)) {
    PrefillPeer* peer = peers_.prefill(*id);
    if (peer == nullptr) continue;
    std::erase_if(peer->draining, [&](Serial serial) {
      const auto request = requests_.find(serial);
      return request == requests_.end() ||
             std::ranges::find(request->second.legs, *id, &Leg::peer)->reads == 0;
    });
    if (peer->draining.empty()) continue;
    for (const LinkState& link : peer->links.all) {
      if (link.reads != 0 && now >= link.read_at + kStallTime) stalled.push_back(link.id);
    }
    watch_links(*peer, now);
  }
  return stalled;
}

}  // namespace kvlane::protocol
