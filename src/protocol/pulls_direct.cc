// The half of Pulls that serves the direct path: grants, reads and their confirmation.
#include <algorithm>

#include "cache/placement.h"
#include "core/error.h"
#include "protocol/pulls.h"

namespace kvlane::protocol {
namespace {

// A read can't be taken back. If a request has ended but for its reads, and none of that peer's
// completes for this long, the link is given up, which ends them.
constexpr Duration kStallTime{1000};

}  // namespace

bool Pulls::goes_direct(const Leg& leg, Peer& peer) {
  const auto forbidden = [&](std::string_view why) {
    if (peer.direct.forced || peer.direct.map) peers_.warn_of_packing(peer, why);
    return false;
  };
  if (!peer.direct.possible())
    return forbidden("both sides must set allow_direct, and neither the packed path");
  if (!*peer.source) return forbidden(peer.source->error().message);
  if ((*peer.source)->mapped) return true;
  if (leg.selection->converts() || (*peer.plan)->narrows(peer.hello->cache))
    return forbidden("a link's reads can't convert a dtype or a scale");
  return peer.direct.forced || peer.worth_reading;
}

Result<> Pulls::open_inflow(const Request& request, Leg& leg, const Peer& peer, Tables tables) {
  KVLANE_TRY(check_peer_tables(*(*peer.source)->cache, tables, request.spec.tokens));
  // What prefill would do to the values before it sent them.
  const Plan& plan = **peer.plan;
  Conversion conversion;
  if (plan.narrows(peer.hello->cache)) {
    conversion =
        convert_on_prefill(plan, {peer.hello->cache, *leg.scales},
                           scales_of(plan, {config_.cache->description, *request.spec.scales}));
  }
  leg.inflow.emplace(std::make_shared<const Selection>(
      *peer.plan, std::make_shared<const Tables>(std::move(tables)), request.spec.tokens,
      std::move(conversion)));
  return {};
}

void Pulls::on_readable(Peer& peer, Readable message) {
  const auto [request, leg] = find_leg(peer.id, message.claim);
  if (request == nullptr || !leg->direct) return;
  const auto grant = [&]() -> Result<> {
    if (!leg->inflow) KVLANE_TRY(open_inflow(*request, *leg, peer, std::move(message.blocks)));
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
  if (std::exchange(leg->inflow->has_turn, true)) return;
  peer.turns.push_back(leg->claim);
  actions_.emplace_back(WakeLink{peer.id});
}

std::optional<Chunk> Pulls::begin_read(Time now, Peer& peer, std::int64_t max_bytes) {
  while (!peer.turns.empty()) {
    const ClaimId claim = peer.turns.front();
    peer.turns.pop_front();
    const auto [request, leg] = find_leg(peer.id, claim);
    if (request == nullptr) continue;
    const auto range = leg->inflow->take(max_bytes);
    leg->inflow->has_turn = range.has_value();
    if (!range) continue;
    peer.turns.push_back(claim);
    ++request->inserts;
    ++leg->reads;
    if (peer.reads++ == 0) peer.read_at = now;
    return Chunk{request->serial,
                 {config_.incarnation, claim, range->offset, range->bytes},
                 leg->selection,
                 leg->inflow->source()};
  }
  return std::nullopt;
}

void Pulls::end_read(Time now, const Chunk& chunk, const Result<>& outcome,
                     const std::string& route) {
  Request& request = requests_.at(chunk.request);
  const std::size_t index = chunk.range.claim - request.legs.front().claim;
  Leg& leg = request.legs[index];
  --request.inserts;
  --leg.reads;
  if (Peer* peer = peers_.find(leg.peer)) {
    --peer->reads;
    peer->read_at = now;
    peer->owes_since.reset();
  }
  if (request.outcome) return end_if_idle(request);
  if (!outcome)
    return finish(request, outcome.error().within("peer " + request.spec.tickets[index].address));
  if (request.route.empty()) request.route = route;
  leg.inflow->read({chunk.range.offset, chunk.range.bytes});
  ask_to_confirm(leg);
}

void Pulls::ask_to_confirm(Leg& leg) {
  if (const auto bytes = leg.inflow->ask()) peers_.send(leg.peer, Confirm{leg.claim, *bytes});
}

void Pulls::on_confirmed(const Peer& peer, const Confirmed& message) {
  const auto [request, leg] = find_leg(peer.id, message.claim);
  if (request == nullptr || !leg->inflow) return;
  const std::vector<PayloadRange> ranges = leg->inflow->confirm(message.bytes);
  ask_to_confirm(*leg);
  count(*request, *leg, ranges);
}

void Pulls::watch_reads(const Request& request) {
  for (const Leg& leg : request.legs) {
    Peer* peer = peers_.find(leg.peer);
    if (leg.reads == 0 || peer == nullptr) continue;
    peer->draining.insert(request.serial);
    stalls_.set(peer->id, peer->read_at + kStallTime);
  }
}

std::vector<PeerId> Pulls::take_stalled(Time now) {
  std::vector<PeerId> stalled;
  while (const auto id = stalls_.pop_due(now)) {
    Peer* peer = peers_.find(*id);
    if (peer == nullptr) continue;
    std::erase_if(peer->draining, [&](Serial serial) {
      const auto request = requests_.find(serial);
      return request == requests_.end() ||
             std::ranges::find(request->second.legs, *id, &Leg::peer)->reads == 0;
    });
    if (peer->draining.empty()) continue;
    if (now >= peer->read_at + kStallTime) {
      stalled.push_back(*id);
    } else {
      stalls_.set(*id, peer->read_at + kStallTime);
    }
  }
  return stalled;
}

}  // namespace kvlane::protocol
