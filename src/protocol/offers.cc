#include "protocol/offers.h"

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::protocol {
namespace {

constexpr std::size_t kMaxClaimsPerPeer = std::size_t{1} << 18;
constexpr std::size_t kRememberedCancels = 4096;

Result<> check_pull(const Peer& peer, const OfferSpec& offer, const Pull& pull) {
  if (*peer.plan == nullptr || pull.first_token < 0 || pull.first_token >= pull.end_token) {
    return fail(ErrorKind::corrupt, "the pull has no plan or no tokens");
  }
  if (pull.weights_version != offer.weights_version) {
    return fail(ErrorKind::mismatch,
                "weights version is {} in the offer and {} in the pull; compute the prompt again",
                quote(offer.weights_version), quote(pull.weights_version));
  }
  if (pull.end_token > offer.num_tokens) {
    return fail(ErrorKind::mismatch, "the pull asks for {} tokens, but only {} were offered",
                pull.end_token, offer.num_tokens);
  }
  return {};
}

}  // namespace

void Offers::add(Time now, Serial serial, OfferSpec spec) {
  offers_.emplace(serial, Offer{std::move(spec)});
  leases_.set(serial, now + config_.lease);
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
}

Offers::ClaimState* Offers::find_claim(PeerId peer, ClaimId claim) {
  auto& open = claims_[peer].open;
  const auto found = open.find(claim);
  return found == open.end() ? nullptr : &found->second;
}

Result<> Offers::admit(const Claims& claims, const Claim& message) const {
  if (recently_cancelled_.contains(message.offer)) {
    return fail(ErrorKind::cancelled, "the offer was cancelled");
  }
  const auto found = offers_.find(message.offer);
  if (found == offers_.end() || found->second.over) {
    return fail(ErrorKind::expired,
                "the offer has ended: its lease of {} ms lapsed, or all its readers have come",
                config_.lease.count());
  }
  const OfferKey& key = found->second.spec.key;
  // Without a branch, so that the time taken says nothing about the key.
  if (((key[0] ^ message.key[0]) | (key[1] ^ message.key[1])) != 0) {
    return fail(ErrorKind::denied, "the ticket's key is wrong");
  }
  if (claims.open.size() >= kMaxClaimsPerPeer) {
    return fail(ErrorKind::exhausted, "one peer may have {} claims at once", kMaxClaimsPerPeer);
  }
  return {};
}

void Offers::on(Time now, const Peer& peer, const Claim& message) {
  Claims& claims = claims_[peer.id];
  if (message.claim <= claims.last) return;
  claims.last = message.claim;
  if (const auto admitted = admit(claims, message); !admitted) {
    peers_.send(peer.id, Refuse{message.claim, admitted.error()});
    return;
  }
  claims.open[message.claim].offer = message.offer;
  offers_.at(message.offer).claims.emplace(peer.id, message.claim);
  leases_.set(message.offer, now + config_.lease);
}

void Offers::on(Time now, const Peer& peer, const Renew& message) {
  if (const ClaimState* claim = find_claim(peer.id, message.claim)) {
    leases_.set(claim->offer, now + config_.lease);
  }
}

void Offers::on(Time now, const Peer& peer, const Pull& message) {
  ClaimState* claim = find_claim(peer.id, message.claim);
  if (claim == nullptr || claim->pulled) return;
  claim->pulled = true;
  const OfferSpec& offer = offers_.at(claim->offer).spec;
  if (const auto checked = check_pull(peer, offer, message); !checked) {
    peers_.send(peer.id, Refuse{message.claim, checked.error()});
    release(peer, message.claim, checked);
    return;
  }
  claim->selection = {*peer.plan, offer.blocks, {message.first_token, message.end_token}};
  leases_.set(claim->offer, now + config_.lease);
  claims_[peer.id].turns.push_back(message.claim);
  actions_.emplace_back(StartSending{peer.id});
}

void Offers::on(Time /*now*/, const Peer& peer, const Release& message) {
  if (find_claim(peer.id, message.claim) == nullptr) return;
  Result<> outcome;
  if (message.error) {
    outcome = fail(message.error->kind, "its pull failed: {}", printable(message.error->message));
  }
  release(peer, message.claim, outcome);
}

void Offers::on(Time /*now*/, const Peer& peer, const Unclaim& message) {
  if (find_claim(peer.id, message.claim) != nullptr) unclaim(peer.id, message.claim);
}

void Offers::on_peer_lost(const Peer& peer, const Error& error) {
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
}

Serial Offers::unclaim(PeerId peer, ClaimId claim) {
  const Serial serial = claims_.at(peer).open.extract(claim).mapped().offer;
  offers_.at(serial).claims.erase({peer, claim});
  return serial;
}

void Offers::release(const Peer& peer, ClaimId claim, const Result<>& outcome) {
  const Serial serial = unclaim(peer.id, claim);
  Offer& offer = offers_.at(serial);
  if (offer.verdict && !outcome) offer.verdict = peer.blame(outcome.error());
  offer.readers.add(peer.hello->cache);
  if (offer.readers.complete() >= offer.spec.readers) finish(serial, offer.verdict);
}

std::optional<Chunk> Offers::begin_gather(PeerId peer, std::int64_t max_bytes) {
  const auto claims = claims_.find(peer);
  if (claims == claims_.end()) return std::nullopt;
  for (auto& turns = claims->second.turns; !turns.empty();) {
    const ClaimId id = turns.front();
    turns.pop_front();
    ClaimState* claim = find_claim(peer, id);
    if (claim == nullptr) continue;

    const std::int64_t left = claim->selection.bytes() - claim->gathered_bytes;
    const ChunkRange range{peers_.find(peer)->hello->incarnation, id, claim->gathered_bytes,
                           std::min(left, max_bytes)};
    claim->gathered_bytes += range.bytes;
    if (range.bytes < left) turns.push_back(id);
    ++offers_.at(claim->offer).gathers;
    return Chunk{claim->offer, range, claim->selection};
  }
  return std::nullopt;
}

void Offers::end_gather(const Chunk& chunk) {
  --offers_.at(chunk.request).gathers;
  end_if_idle(chunk.request);
}

void Offers::tick(Time now) {
  while (const auto serial = leases_.pop_due(now)) {
    finish(*serial, fail(ErrorKind::expired,
                         "the offer's lease of {} ms lapsed; hold it while its request queues, or "
                         "raise lease_seconds",
                         config_.lease.count()));
  }
}

void Offers::finish(Serial serial, const Result<>& outcome) {
  Offer& offer = offers_.at(serial);
  offer.over = true;
  offer.verdict = outcome;
  leases_.clear(serial);
  const Error taken =
      fail(ErrorKind::expired, "all {} readers of the offer have already come", offer.spec.readers);
  const bool by_readers = offer.readers.complete() >= offer.spec.readers;
  while (!offer.claims.empty()) {
    const auto [peer, claim] = *offer.claims.begin();
    unclaim(peer, claim);
    peers_.send(peer, Refuse{claim, by_readers ? taken : outcome.error()});
  }
  end_if_idle(serial);
}

void Offers::end_if_idle(Serial serial) {
  const Offer& offer = offers_.at(serial);
  if (!offer.over || offer.gathers != 0) return;
  actions_.emplace_back(End{serial, offer.verdict});
  offers_.erase(serial);
}

}  // namespace kvlane::protocol
