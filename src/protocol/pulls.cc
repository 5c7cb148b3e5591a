#include "protocol/pulls.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::protocol {

Pulls::HoldKey Pulls::hold_key(const PullSpec& spec, Serial hold) {
  return {std::ranges::min_element(spec.tickets, {}, &Ticket::key)->key, hold};
}

Result<> Pulls::add(Time now, Serial serial, PullSpec spec) {
  if (spec.fetch) {
    const auto pull = requests_.find(spec.fetch->pull);
    if (pull == requests_.end() || pull->second.outcome)
      return fail(ErrorKind::cancelled, "the pull has ended");
    pull->second.fetches.insert(serial);
  }
  Request& request = requests_.emplace(serial, Request{serial, std::move(spec)}).first->second;
  request.legs.resize(request.spec.tickets.size());
  for (Leg& leg : request.legs) {
    leg.claim = ++last_claim_;
    open_leg(now, request, leg);
  }
  request.began_at = now;
  timeouts_.set(serial, now + request.spec.first_timeout());
  schedule_renewal(now, request);
  if (request.spec.is_plain_hold()) {
    holds_.insert(hold_key(request.spec, serial));
  } else if (const auto hold = hold_for(request.spec)) {
    finish(requests_.at(*hold), {});
  }
  review(request);
  return {};
}

void Pulls::conclude(Serial serial) {
  const auto found = requests_.find(serial);
  if (found != requests_.end() && !found->second.outcome) finish(found->second, {});
}

void Pulls::open_leg(Time now, Request& request, Leg& leg) {
  const Ticket& ticket = request.spec.tickets[&leg - request.legs.data()];
  const auto peer = peers_.dial(now, ticket.address, ticket.incarnation,
                                /*beyond_limit=*/request.spec.is_release());
  if (!peer) {
    leg.error = peer.error();
    return;
  }
  leg.peer = *peer;
  leg.open = true;
  open_claims_[{leg.peer, leg.claim}] = request.serial;
  const PullSpec& spec = request.spec;
  if (spec.by_id)
    return peers_.send(leg.peer, ClaimById{leg.claim, ticket.request_id, spec.timeout.count()});
  static const SharedScales ones = std::make_shared<const ScaleSet>();
  for (const SharedScales& known : {ones, peers_.prefill(leg.peer)->binding.offered_scales}) {
    if (known != nullptr && known->id == ticket.terms.scales) leg.scales = known;
  }
  const bool send_scales = leg.scales == nullptr && spec.tokens.size() != 0;
  peers_.send(leg.peer, Claim{leg.claim, ticket.offer, ticket.key, send_scales});
}

void Pulls::close_leg(const Request& request, Leg& leg, const Result<>& outcome) {
  if (!std::exchange(leg.open, false)) return;
  open_claims_.erase({leg.peer, leg.claim});
  if (request.spec.is_plain_hold() || request.spec.fetch)
    return peers_.send(leg.peer, Unclaim{leg.claim});
  const Reader place = request.spec.reader.value_or(Reader{.ranks = 0});
  peers_.send(leg.peer, Release{leg.claim, outcome ? std::nullopt : std::optional(outcome.error()),
                                place.rank, place.ranks});
}

std::optional<Serial> Pulls::hold_for(const PullSpec& pull) const {
  const auto oldest = holds_.lower_bound(hold_key(pull, 0));
  if (pull.is_plain_hold() || pull.fetch || oldest == holds_.end() ||
      *oldest != hold_key(pull, oldest->second))
    return std::nullopt;
  return oldest->second;
}

void Pulls::schedule_renewal(Time now, Request& request) {
  const Duration lease = std::ranges::min_element(request.spec.tickets, {}, &Ticket::lease)->lease;
  request.renew_at = std::min(request.renew_at, now + renewal_interval(lease));
  renewals_.set(request.serial, request.renew_at);
}

void Pulls::open_gate(Serial serial) {
  const auto found = requests_.find(serial);
  if (found == requests_.end() || found->second.outcome) return;
  found->second.spec.gated = false;
  review(found->second);
}

void Pulls::cancel(Serial serial, const Error& reason) {
  const auto found = requests_.find(serial);
  if (found != requests_.end() && !found->second.outcome) finish(found->second, reason);
}

void Pulls::cancel_all(const Error& reason) {
  // A pull of weights takes its fetches with it.
  for (auto next = requests_.begin(); next != requests_.end();) {
    const Serial serial = next->first;
    cancel(serial, reason);
    next = requests_.upper_bound(serial);
  }
}

std::pair<Pulls::Request*, Leg*> Pulls::find_leg(PeerId peer, ClaimId claim) {
  const auto found = open_claims_.find({peer, claim});
  if (found == open_claims_.end()) return {};
  Request& request = requests_.at(found->second);
  return {&request, &request.legs[claim - request.legs.front().claim]};
}

std::vector<ClaimId> Pulls::claims_on(PeerId peer) const {
  std::vector<ClaimId> claims;
  for (auto next = open_claims_.lower_bound({peer, 0});
       next != open_claims_.end() && next->first.first == peer; ++next) {
    claims.push_back(next->first.second);
  }
  return claims;
}

void Pulls::on_news(const PrefillPeer& peer) {
  for (const ClaimId claim : claims_on(peer.id)) {
    if (Request* request = find_leg(peer.id, claim).first) review(*request);
  }
}

Result<> Pulls::on_offered(Time now, PrefillPeer& peer, Offered message) {
  const std::uint64_t id = message.terms.scales;
  auto checked = check_range("lease_ms", message.lease_ms, 1, kMaxDuration.count());
  if (checked &&
      (peer.binding.offered_scales == nullptr || peer.binding.offered_scales->id != id)) {
    if (id != 0 && message.scales.empty())
      return fail(ErrorKind::corrupt, "an offer came without its scales");
    peer.binding.offered_scales =
        std::make_shared<const ScaleSet>(ScaleSet{id, std::move(message.scales)});
    checked = peer.binding.offered_scales->check(peer.hello->cache);
  }
  if (!checked) return fail(ErrorKind::corrupt, "bad offer: {}", checked.error().message);
  const auto [request, leg] = find_leg(peer.id, message.claim);
  if (request == nullptr || leg->scales != nullptr) return {};
  leg->scales = peer.binding.offered_scales;
  Ticket& ticket = request->spec.tickets[leg - request->legs.data()];
  ticket.terms = message.terms;
  ticket.lease = Duration(message.lease_ms);
  schedule_renewal(now, *request);
  review(*request);
  return {};
}

void Pulls::on(const PrefillPeer& peer, const Refuse& message) {
  fail_leg(peer.id, message.claim,
           peer.blame({message.error.kind, printable(message.error.message)}));
}

void Pulls::on_link_lost(const PrefillPeer& peer, std::int64_t link) {
  for (const ClaimId claim : claims_on(peer.id)) {
    const auto [request, leg] = find_leg(peer.id, claim);
    if (!leg->asked) continue;
    peers_.send(peer.id, Resend{claim, link, leg->begun.ranges()});
    actions_.emplace_back(Resumed{Resumed::What::pull});
  }
}

void Pulls::on_peer_lost(const PrefillPeer& peer, const Error& error, bool spare) {
  // Prefill counts a pull that it has had as a failed reader.
  std::set<ClaimId> unheard;
  for (const Message& message : peer.session.unacknowledged()) {
    if (const auto* pull = std::get_if<Pull>(&message)) unheard.insert(pull->claim);
  }
  for (const ClaimId claim : claims_on(peer.id)) {
    const auto [request, leg] = find_leg(peer.id, claim);
    if (request == nullptr) continue;
    // By id, another agent might answer at that address, with another plan.
    const bool may_start_over =
        !leg->started_over && (!request->started || (unheard.contains(claim) &&
                                                     leg->begun.empty() && !request->spec.by_id));
    if (!spare || !may_start_over) fail_leg(peer.id, claim, peer.blame(error));
  }
  stalls_.clear(peer.id);
}

void Pulls::start_over(Time now, PeerId removed) {
  std::set<Serial> moved;
  for (const ClaimId claim : claims_on(removed)) {
    const auto [request, leg] = find_leg(removed, claim);
    open_claims_.erase({removed, claim});
    if (!request->started) *leg = {.claim = claim};
    leg->open = leg->asked = false;
    leg->started_over = true;
    open_leg(now, *request, *leg);
    moved.insert(request->serial);
  }
  for (const Serial serial : moved) {
    const auto found = requests_.find(serial);
    if (found != requests_.end() && !found->second.outcome) review(found->second);
  }
}

void Pulls::fail_leg(PeerId peer, ClaimId claim, const Error& error) {
  const auto [request, leg] = find_leg(peer, claim);
  if (request == nullptr) return;
  leg->error = error;
  // Prefill has dropped the claim, or will when it finds the connection gone.
  leg->open = false;
  open_claims_.erase({peer, claim});
  review(*request);
}

void Pulls::review(Request& request) {
  if (request.spec.is_release()) return finish(request, {});
  if (request.spec.fetch) return fetch(request, *request.spec.fetch);
  // A peer that has not said hello may turn out to have nothing for this rank.
  for (const Leg& leg : request.legs) {
    if (leg.error && (request.spec.hold || leg.needed)) return finish(request, *leg.error);
  }
  if (request.spec.hold) return;
  if (!request.started) {
    const auto prepared = request.prepare(config_, peers_);
    if (!prepared) return finish(request, prepared.error());
    if (!*prepared) return;
    request.spec.offer_timeout = kMaxDuration;
    timeouts_.set(request.serial, request.began_at + request.spec.timeout);
    if (request.spec.gated) return;
  }
  bool paths_known = true;
  for (const Leg& leg : request.legs) {
    if (!leg.open || !leg.needed) continue;
    PrefillPeer& peer = *peers_.prefill(leg.peer);
    if (!peer.binding.plan) return finish(request, peer.blame(peer.binding.plan.error()));
    paths_known &= peer.hello && peers_.prepare_links(peer);
  }
  if (paths_known) ask(request);
}

void Pulls::ask(Request& request) {
  request.started = true;
  const PullSpec& spec = request.spec;
  for (Leg& leg : request.legs) {
    if (!leg.needed) close_leg(request, leg, {});
    if (!leg.open || std::exchange(leg.asked, true)) continue;
    PrefillPeer& peer = *peers_.prefill(leg.peer);
    leg.direct = goes_direct(leg, peer);
    const std::uint64_t wire_scales = peers_.share_scales(peer, *spec.scales);
    peers_.send(leg.peer, Pull{leg.claim, spec.tokens.begin, spec.tokens.end, spec.weights_version,
                               spec.prompt, leg.scales->id, wire_scales, leg.direct});
  }
  if (std::ranges::none_of(request.legs, &Leg::open)) finish(request, {});
}

void Pulls::fetch(Request& request, const FetchSpec& spec) {
  Leg& leg = request.legs.front();
  if (leg.error) return finish(request, *leg.error);
  PrefillPeer& peer = *peers_.prefill(leg.peer);
  if (!peer.hello || leg.asked) return;
  if (const auto opened = peers_.open_links(peer); !opened)
    return finish(request, peer.blame(opened.error()));
  request.started = leg.asked = true;
  leg.parcel = spec.parcel;
  leg.missing_bytes = spec.parcel->bytes();
  peers_.send(leg.peer, Fetch{leg.claim, spec.question, leg.missing_bytes});
}

std::optional<Permit> Pulls::begin_insert(const PrefillPeer& peer, LinkId link,
                                          const ChunkRange& range) {
  const auto [request, leg] = find_leg(peer.id, range.claim);
  if (request == nullptr || range.claimant != config_.incarnation) return std::nullopt;
  const PayloadRange sent{range.offset, range.bytes};
  const Result<bool> fresh = leg->asked ? leg->begin(sent) : Leg::misfit(sent);
  if (!fresh) finish(*request, peer.blame(fresh.error()));
  if (!fresh || !*fresh) return std::nullopt;
  ++request->permits;
  return Permit{Permit::Kind::insert, request->serial, link,       range,
                leg->selection,       nullptr,         leg->parcel};
}

void Pulls::give_back(Time now, const Permit& permit, const Result<>& outcome,
                      const std::string& route) {
  Request& request = requests_.at(permit.request);
  const std::size_t index = permit.range.claim - request.legs.front().claim;
  Leg& leg = request.legs[index];
  const bool read = permit.kind == Permit::Kind::read;
  --request.permits;
  if (read) end_read(now, permit, leg);
  if (request.outcome) return end_if_idle(request);
  const PayloadRange range{permit.range.offset, permit.range.bytes};
  if (read && !outcome && outcome.error().kind == ErrorKind::peer_lost) {
    leg.inflow->take_back(range);
    return give_turn(*peers_.prefill(leg.peer), leg);
  }
  if (!outcome) {
    const bool own_fault = outcome.error().kind == ErrorKind::io;
    return finish(request, own_fault
                               ? outcome
                               : within("peer " + request.spec.tickets[index].address, outcome));
  }
  Request& whole = request.spec.fetch ? requests_.at(request.spec.fetch->pull) : request;
  whole.route.add(permit.link, route);
  if (!read) return count(request, leg, std::array{range});
  leg.inflow->read(range);
  ask_to_confirm(leg);
}

void Pulls::count(Request& request, Leg& leg, std::span<const PayloadRange> verified) {
  for (const auto& [offset, bytes] : verified) {
    auto layers = request.count(leg, offset, bytes, config_.cache->description.first_layer);
    if (!layers.empty()) actions_.emplace_back(Arrived{request.serial, std::move(layers)});
  }
  if (leg.missing_bytes != 0) return;
  close_leg(request, leg, {});
  if (std::ranges::none_of(request.legs, &Leg::open)) finish(request, {});
}

void Pulls::tick(Time now) {
  while (const auto serial = timeouts_.pop_due(now)) {
    Request& request = requests_.at(*serial);
    const bool unoffered = request.spec.by_id && !request.started;
    finish(request, fail(ErrorKind::timed_out, "the {} reached its timeout of {} ms{}",
                         request.spec.is_plain_hold() ? "hold" : "pull",
                         request.spec.first_timeout().count(),
                         unoffered ? " before every rank had offered its id with by_id" : ""));
  }
  while (const auto serial = renewals_.pop_due(now)) {
    Request& request = requests_.at(*serial);
    request.renew_at = Time::max();
    for (Leg& leg : request.legs) {
      leg.started_over = false;
      if (leg.open) peers_.send(leg.peer, Renew{leg.claim});
    }
    schedule_renewal(now, request);
  }
}

void Pulls::finish(Request& request, const Result<>& outcome) {
  request.outcome = outcome;
  for (Leg& leg : request.legs) close_leg(request, leg, outcome);
  timeouts_.clear(request.serial);
  renewals_.clear(request.serial);
  holds_.erase(hold_key(request.spec, request.serial));
  watch_reads(request);
  ++request.permits;  // Or the last fetch to end would end it too.
  for (const Serial serial : std::set(request.fetches))
    cancel(serial, outcome ? Error{ErrorKind::cancelled, "its pull has ended"} : outcome.error());
  --request.permits;
  end_if_idle(request);
}

void Pulls::end_if_idle(Request& request) {
  if (request.permits != 0 || !request.fetches.empty()) return;
  const Serial serial = request.serial;
  actions_.emplace_back(End{serial, *request.outcome, request.bytes, request.route.text()});
  Request* pull = request.spec.fetch ? &requests_.at(request.spec.fetch->pull) : nullptr;
  if (pull != nullptr) pull->bytes += request.bytes;
  requests_.erase(serial);
  if (pull == nullptr) return;
  pull->fetches.erase(serial);
  if (pull->outcome) end_if_idle(*pull);
}

}  // namespace kvlane::protocol
