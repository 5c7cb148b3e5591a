#include "protocol/offers.h"

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::protocol {
namespace {

constexpr std::size_t kMaxClaimsPerPeer = std::size_t{1} << 18;
constexpr std::size_t kRememberedCancels = 4096;
// So that their tables fit a message. A pull of more is packed.
constexpr std::int64_t kMaxDirectBlocks = 1 << 18;

std::int64_t count_entries(const Tables& tables) {
  std::int64_t entries = 0;
  for (const auto& table : tables) entries += std::ssize(table);
  return entries;
}

Error all_readers_came(const OfferSpec& offer) {
  return fail(ErrorKind::expired, "all {} readers of the offer have already come", offer.readers);
}

}  // namespace

Result<> Offers::add(Time now, Serial serial, OfferSpec spec, OfferKey key) {
  if (spec.by_id && !by_id_.emplace(spec.request_id, serial).second) {
    return invalid("an offer with by_id is still running for request {}; such ids must be unique",
                   quote(spec.request_id));
  }
  const auto early = spec.by_id ? early_.take(spec.request_id) : std::vector<EarlyClaims::Entry>();
  std::vector<std::int64_t> ready(spec.ready ? 0 : config_.cache->description.layers.size());
  Offer& offer =
      offers_.emplace(serial, Offer{std::move(spec), key, std::move(ready)}).first->second;
  if (offer.spec.timeout) offer.ends_at = now + *offer.spec.timeout;
  renew(now, serial);
  for (const auto& entry : early) {
    if (!entry.released) open_claim(now, entry.peer, entry.claim, serial, /*describe=*/true);
  }
  for (const auto& entry : early) {
    if (entry.released && offers_.contains(serial))
      count_reader(serial, *entry.released, entry.outcome);
  }
  return {};
}

void Offers::renew(Time now, Serial serial) {
  offers_.at(serial).renewed_at = now;
  set_lease(serial);
}

// A claimed offer's lease runs from when its next renewal is due. So it outlasts any loss that is
// shorter than the lease, whenever that began.
void Offers::set_lease(Serial serial) {
  const Offer& offer = offers_.at(serial);
  if (offer.over) return;
  const Duration wait = offer.claims.empty() ? Duration() : renewal_interval(offer.spec.lease);
  const bool lapses = offer.spec.readers != kAnyReaders;
  leases_.set(serial, std::min(offer.ends_at,
                               lapses ? offer.renewed_at + wait + offer.spec.lease : Time::max()));
}

Result<> Offers::check_ready(Serial serial, std::optional<std::int64_t> tokens) const {
  const auto found = offers_.find(serial);
  if (found == offers_.end() || found->second.over) return {};
  KVLANE_TRY(check_range("num_tokens", tokens.value_or(0), 0, found->second.spec.terms.num_tokens));
  if (found->second.ready.empty())
    return invalid("the offer was made ready; to stream it, make it with ready off");
  return {};
}

// Copies in flight keep the tables that they began with, which agree on all that they read.
Result<> Offers::grow(Serial serial, const std::optional<BlockTables>& blocks,
                      std::optional<std::int64_t> tokens) {
  const auto found = offers_.find(serial);
  if (found == offers_.end() || found->second.over) return {};
  OfferSpec& spec = found->second.spec;
  if (!spec.growing)
    return blocks ? invalid("only a growing offer takes further blocks") : Result<>();
  const LocalCache& cache = *config_.cache;
  const TokenRange all{0, spec.terms.num_tokens};
  const std::int64_t until = std::max(tokens.value_or(all.end), spec.placed_tokens);
  if (!blocks) {
    if (until == spec.placed_tokens) return {};
    return invalid("the offer has blocks for only {} tokens; pass those for {}", spec.placed_tokens,
                   until);
  }
  KVLANE_ASSIGN(SharedTables tables, make_tables(cache, *blocks, all, Access::read, until));
  KVLANE_TRY(check_unmoved(cache, *spec.blocks, *tables, all, spec.placed_tokens));
  if (std::exchange(spec.placed_tokens, until) == until) return {};
  spec.blocks = std::move(tables);
  for (const auto& [peer, id] : found->second.claims) {
    ClaimState& claim = *find_claim(peer, id);
    if (!claim.outflow) continue;
    claim.outflow->move_to(cache, spec.blocks);
    if (claim.direct)
      claim.untold_blocks =
          tables_for_peer(cache, *spec.blocks, claim.outflow->selection()->tokens());
  }
  return {};
}

void Offers::open_gate(Serial serial) {
  const auto found = offers_.find(serial);
  if (found == offers_.end()) return;
  found->second.spec.gated = false;
  for (const auto& [peer, claim] : found->second.claims) give_turn(peer, claim);
}

void Offers::mark_ready(Time now, Serial serial, std::optional<std::int64_t> layer,
                        std::optional<std::int64_t> tokens) {
  const auto found = offers_.find(serial);
  if (found == offers_.end() || found->second.over) return;
  Offer& offer = found->second;
  const std::int64_t offered = offer.spec.terms.num_tokens;
  const std::int64_t ready = tokens.value_or(offered) == offered ? kAllReady : *tokens;
  bool news = false;
  for (std::int64_t& marked :
       layer ? std::span(offer.ready).subspan(*layer, 1) : std::span(offer.ready)) {
    news |= ready > marked;
    marked = std::max(marked, ready);
  }
  if (!news) return;
  renew(now, serial);
  for (const auto& [peer, claim] : offer.claims) give_turn(peer, claim);
}

void Offers::cancel(Serial serial, const Error& reason) {
  const auto found = offers_.find(serial);
  if (found == offers_.end() || found->second.over) return;
  recently_cancelled_.insert(serial);
  if (recently_cancelled_.size() > kRememberedCancels) {
    recently_cancelled_.erase(recently_cancelled_.begin());
  }
  finish(serial, reason);
}

void Offers::cancel_all(const Error& reason) {
  for (auto next = offers_.begin(); next != offers_.end();) cancel((next++)->first, reason);
  early_ = {};
}

Offers::ClaimState* Offers::find_claim(PeerId peer, ClaimId claim) {
  auto& open = claims_[peer].open;
  const auto found = open.find(claim);
  return found == open.end() ? nullptr : &found->second;
}

Result<> Offers::admit(const Claim& message) const {
  if (recently_cancelled_.contains(message.offer)) {
    return fail(ErrorKind::cancelled, "the offer was cancelled");
  }
  const auto found = offers_.find(message.offer);
  if (found == offers_.end() || found->second.over) {
    return fail(ErrorKind::expired,
                "the offer has ended: its lease lapsed, or all its readers have come");
  }
  const OfferKey& key = found->second.key;
  // Without a branch, so that the time taken says nothing about the key.
  if (((key[0] ^ message.key[0]) | (key[1] ^ message.key[1])) != 0) {
    return fail(ErrorKind::denied, "the ticket was altered, or is not of this offer");
  }
  return {};
}

void Offers::open_claim(Time now, PeerId peer, ClaimId claim, Serial serial, bool describe) {
  auto& open = claims_[peer].open;
  if (open.size() >= kMaxClaimsPerPeer) {
    return peers_.send(
        peer, Refuse{claim, fail(ErrorKind::exhausted, "one peer may have {} claims at once",
                                 kMaxClaimsPerPeer)});
  }
  open[claim].offer = serial;
  Offer& offer = offers_.at(serial);
  offer.claims.emplace(peer, claim);
  renew(now, serial);
  if (!describe || offer.spec.holder) return;
  Offered offered{claim, offer.spec.lease.count(), offer.spec.terms};
  if (std::exchange(claims_[peer].sent_scales, offered.terms.scales) != offered.terms.scales)
    offered.scales = offer.spec.scales->values;
  peers_.send(peer, std::move(offered));
}

void Offers::give_turn(PeerId peer, ClaimId id) {
  ClaimState& claim = *find_claim(peer, id);
  if (claim.direct) return grant(peer, id, claim);
  if (!claim.outflow || std::exchange(claim.has_turn, true)) return;
  claims_[peer].turns.push_back(id);
  peers_.decode(peer)->backlog = true;
  actions_.emplace_back(WakeLinks{peer});
}

void Offers::grant(PeerId peer, ClaimId id, ClaimState& claim) {
  const Offer& offer = offers_.at(claim.offer);
  if (offer.spec.gated) return;
  Readable readable{.claim = id, .placed_tokens = offer.spec.placed_tokens};
  while (const auto range = claim.outflow->take(offer.ready, claim.outflow->selection()->bytes()))
    readable.ranges.push_back(*range);
  if (readable.ranges.empty()) return;
  readable.blocks = std::exchange(claim.untold_blocks, {});
  peers_.send(peer, std::move(readable));
}

void Offers::on(Time now, const DecodePeer& peer, const Claim& message) {
  if (message.claim <= claims_[peer.id].last) return;
  claims_[peer.id].last = message.claim;
  const auto admitted = admit(message);
  if (admitted) return open_claim(now, peer.id, message.claim, message.offer, message.send_scales);
  peers_.send(peer.id, Refuse{message.claim, admitted.error()});
  if (admitted.error().kind != ErrorKind::denied) return;
  actions_.emplace_back(Warn{fmt::format("peer {} was denied request {}: {}", peer.address,
                                         quote(offers_.at(message.offer).spec.request_id),
                                         admitted.error().message)});
}

void Offers::on(Time now, const DecodePeer& peer, const ClaimById& message) {
  if (message.claim <= claims_[peer.id].last) return;
  claims_[peer.id].last = message.claim;
  if (const auto found = by_id_.find(message.request_id); found != by_id_.end()) {
    return open_claim(now, peer.id, message.claim, found->second, /*describe=*/true);
  }
  // A lease longer than decode's timeout, so that its release still finds the claim.
  const Time deadline = now + std::min(Duration(message.timeout_ms), kMaxDuration) + config_.lease;
  auto waits = check_label("request_id", message.request_id);
  if (waits) waits = early_.add({message.request_id, peer.id, message.claim}, deadline);
  if (!waits) peers_.send(peer.id, Refuse{message.claim, waits.error()});
}

void Offers::on(Time now, const DecodePeer& peer, const Renew& message) {
  if (const ClaimState* claim = find_claim(peer.id, message.claim)) renew(now, claim->offer);
}

void Offers::on(Time now, const DecodePeer& peer, const Pull& message) {
  ClaimState* claim = find_claim(peer.id, message.claim);
  if (claim == nullptr || claim->pulled || claim->outflow) return;
  Offer& offer = offers_.at(claim->offer);
  if (++offer.pulls[peer.id] > offer.spec.readers) {
    unclaim(peer.id, message.claim);
    return peers_.send(peer.id, Refuse{message.claim, all_readers_came(offer.spec)});
  }
  claim->pulled = true;
  auto admitted = admit_pull(*config_.cache, offer.spec, peer, message);
  if (!admitted) {
    peers_.send(peer.id, Refuse{message.claim, admitted.error()});
    return release(peer, message.claim, admitted.error());
  }
  claim->outflow.emplace(std::move(*admitted), config_.cache->description.first_layer);
  // The first release reads the blocks of only the first grant.
  claim->direct = message.direct && peer.terms.direct() &&
                  (peer.terms.heals || !offer.spec.growing) &&
                  count_entries(*offer.spec.blocks) <= kMaxDirectBlocks;
  if (claim->direct) {
    claim->untold_blocks =
        tables_for_peer(*config_.cache, *offer.spec.blocks, claim->outflow->selection()->tokens());
  }
  renew(now, claim->offer);
  give_turn(peer.id, message.claim);
}

void Offers::on(Time /*now*/, const DecodePeer& peer, const Fetch& message) {
  ClaimState* claim = find_claim(peer.id, message.claim);
  if (claim == nullptr || claim->outflow) return;
  auto parcel = admit_fetch(offers_.at(claim->offer).spec, message);
  if (!parcel) {
    unclaim(peer.id, message.claim);
    return peers_.send(peer.id, Refuse{message.claim, parcel.error()});
  }
  claim->outflow.emplace(std::move(*parcel));
  give_turn(peer.id, message.claim);
}

void Offers::on(Time /*now*/, const DecodePeer& peer, const Resend& message) {
  ClaimState* claim = find_claim(peer.id, message.claim);
  if (claim == nullptr || !claim->outflow) return;
  claim->outflow->take_back(message.link, message.except);
  give_turn(peer.id, message.claim);
}

// An offer's claims end with it. So this one's blocks are as they were when they were read.
void Offers::on(Time /*now*/, const DecodePeer& peer, const Confirm& message) {
  ClaimState* claim = find_claim(peer.id, message.claim);
  if (claim == nullptr || !claim->direct) return;
  peers_.send(peer.id, Confirmed{message.claim, message.bytes});
  const std::int64_t read =
      std::clamp(message.bytes, claim->confirmed, claim->outflow->selection()->bytes());
  actions_.emplace_back(Served{read - std::exchange(claim->confirmed, read)});
}

void Offers::on(Time /*now*/, const DecodePeer& peer, const Release& message) {
  Result<> outcome;
  if (message.error) {
    outcome = fail(message.error->kind, "its pull failed: {}",
                   printable(message.error->message.substr(0, kMaxLabelBytes)));
  }
  std::optional<Reader> reader;
  if (message.rank < message.ranks && message.ranks <= kMaxRanks)
    reader = {message.rank, message.ranks};
  if (find_claim(peer.id, message.claim) != nullptr)
    return release(peer, message.claim, outcome, reader);
  early_.release(peer.id, message.claim, Reader::of(peer.hello->cache),
                 within("peer " + peer.address, outcome));
}

void Offers::on(Time /*now*/, const DecodePeer& peer, const Unclaim& message) {
  if (find_claim(peer.id, message.claim) != nullptr) unclaim(peer.id, message.claim);
  early_.drop(peer.id, message.claim);
}

void Offers::on_peer_lost(const DecodePeer& peer, const Error& error) {
  // A pull has failed, and so waives. A hold's request may yet be pulled over a new connection.
  for (auto& open = claims_[peer.id].open; !open.empty();) {
    const auto& [id, claim] = *open.begin();
    if (claim.pulled) {
      release(peer, id, error);
    } else {
      unclaim(peer.id, id);
    }
  }
  claims_.erase(peer.id);
  early_.drop_peer(peer.id);
}

Serial Offers::unclaim(PeerId peer, ClaimId claim) {
  const Serial serial = claims_.at(peer).open.extract(claim).mapped().offer;
  offers_.at(serial).claims.erase({peer, claim});
  set_lease(serial);
  return serial;
}

void Offers::release(const DecodePeer& peer, ClaimId claim, const Result<>& outcome,
                     const std::optional<Reader>& reader) {
  count_reader(unclaim(peer.id, claim), reader.value_or(Reader::of(peer.hello->cache)),
               outcome ? outcome : peer.blame(outcome.error()));
}

void Offers::count_reader(Serial serial, const Reader& reader, const Result<>& outcome) {
  Offer& offer = offers_.at(serial);
  if (offer.verdict) offer.verdict = outcome;
  offer.readers.add(reader);
  if (offer.readers.complete() >= offer.spec.readers) finish(serial, offer.verdict);
}

std::optional<Permit> Offers::begin_gather(LinkId link, std::int64_t max_bytes) {
  const PeerId peer = link.peer;
  const auto claims = claims_.find(peer);
  if (claims == claims_.end()) return std::nullopt;
  for (auto& turns = claims->second.turns; !turns.empty();) {
    const ClaimId id = turns.front();
    turns.pop_front();
    ClaimState* claim = find_claim(peer, id);
    if (claim == nullptr) continue;
    Offer& offer = offers_.at(claim->offer);
    const auto range = offer.spec.gated
                           ? std::nullopt
                           : claim->outflow->take_chunk(offer.ready, max_bytes, link.index);
    claim->has_turn = range.has_value();
    if (!range) continue;
    turns.push_back(id);
    ++offer.gathers;
    return Permit{Permit::Kind::gather,
                  claim->offer,
                  link,
                  {peers_.find(peer)->hello->incarnation, id, range->offset, range->bytes},
                  claim->outflow->selection(),
                  nullptr,
                  claim->outflow->parcel()};
  }
  return std::nullopt;
}

void Offers::end_gather(const Permit& permit) {
  --offers_.at(permit.request).gathers;
  end_if_idle(permit.request);
}

void Offers::tick(Time now) {
  while (const auto entry = early_.take_expired(now)) {
    if (entry->released) continue;
    peers_.send(entry->peer,
                Refuse{entry->claim, fail(ErrorKind::timed_out, "the offer didn't come")});
  }
  while (const auto serial = leases_.pop_due(now)) {
    Offer& offer = offers_.at(*serial);
    if (now >= offer.ends_at) {
      finish(*serial, fail(ErrorKind::timed_out, "the offer reached its timeout of {} ms",
                           offer.spec.timeout.value_or(Duration()).count()));
      continue;
    }
    offer.lapsed = true;
    finish(*serial, fail(ErrorKind::expired,
                         "the offer's lease of {} ms lapsed; hold it while its request queues, or "
                         "raise lease_seconds",
                         offer.spec.lease.count()));
  }
}

void Offers::finish(Serial serial, const Result<>& outcome) {
  Offer& offer = offers_.at(serial);
  offer.over = true;
  offer.verdict = outcome;
  leases_.clear(serial);
  if (offer.spec.by_id) by_id_.erase(offer.spec.request_id);
  const bool by_readers = offer.readers.complete() >= offer.spec.readers;
  while (!offer.claims.empty()) {
    const auto [peer, claim] = *offer.claims.begin();
    unclaim(peer, claim);
    peers_.send(peer, Refuse{claim, by_readers ? all_readers_came(offer.spec) : outcome.error()});
  }
  end_if_idle(serial);
}

void Offers::end_if_idle(Serial serial) {
  const Offer& offer = offers_.at(serial);
  if (!offer.over || offer.gathers != 0) return;
  actions_.emplace_back(End{.request = serial, .outcome = offer.verdict, .lapsed = offer.lapsed});
  offers_.erase(serial);
}

}  // namespace kvlane::protocol
