// The prefill side: offers, their leases, and the claims that peers have on them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "protocol/actions.h"
#include "protocol/admission.h"
#include "protocol/deadlines.h"
#include "protocol/early_claims.h"
#include "protocol/outflow.h"
#include "protocol/peers.h"
#include "protocol/readers.h"

namespace kvlane::protocol {

class Offers {
 public:
  Offers(const Config& config, Peers& peers, Actions& actions)
      : config_(config), peers_(peers), actions_(actions) {}

  Result<> add(Time now, Serial serial, OfferSpec spec, OfferKey key);
  void mark_ready(Time now, Serial serial, std::optional<std::int64_t> layer,
                  std::optional<std::int64_t> tokens);
  Result<> check_ready(Serial serial, std::optional<std::int64_t> tokens) const;
  Result<> grow(Serial serial, const std::optional<BlockTables>& blocks,
                std::optional<std::int64_t> tokens);
  void open_gate(Serial serial);
  void cancel(Serial serial, const Error& reason);
  void cancel_all(const Error& reason);
  [[nodiscard]] std::size_t size() const { return offers_.size(); }

  // From a peer that has said hello. A stale or repeated message changes nothing.
  void on(Time now, const DecodePeer& peer, const Claim& message);
  void on(Time now, const DecodePeer& peer, const ClaimById& message);
  void on(Time now, const DecodePeer& peer, const Renew& message);
  void on(Time now, const DecodePeer& peer, const Pull& message);
  void on(Time now, const DecodePeer& peer, const Fetch& message);
  void on(Time now, const DecodePeer& peer, const Resend& message);
  void on(Time now, const DecodePeer& peer, const Confirm& message);
  void on(Time now, const DecodePeer& peer, const Release& message);
  void on(Time now, const DecodePeer& peer, const Unclaim& message);
  void on_peer_lost(const DecodePeer& peer, const Error& error);

  // The next chunk for the peer. Its pulls take turns, so a long one doesn't starve the rest.
  std::optional<Permit> begin_gather(LinkId link, std::int64_t max_bytes);
  void end_gather(const Permit& permit);

  void tick(Time now);
  [[nodiscard]] Time next_deadline() const {
    return std::min(leases_.next(), early_.next_deadline());
  }

 private:
  struct Offer {
    OfferSpec spec;
    OfferKey key;
    std::vector<std::int64_t> ready{};  // Each layer's tokens. Empty if it began ready.
    std::set<std::pair<PeerId, ClaimId>> claims{};
    std::map<PeerId, std::int64_t> pulls{};
    Time renewed_at{};
    Time ends_at = Time::max();
    Readers readers{};
    Result<> verdict{};  // The first failure so far.
    bool over = false;   // It only waits for its gathers.
    bool lapsed = false;
    int gathers = 0;
  };
  struct ClaimState {
    Serial offer = 0;
    bool pulled = false;
    std::optional<Outflow> outflow{};
    bool has_turn = false;
    bool direct = false;         // Its ranges are granted, and not gathered.
    Tables untold_blocks{};      // For its next grant.
    std::int64_t confirmed = 0;  // In bytes.
  };
  struct Claims {
    ClaimId last = 0;
    std::uint64_t sent_scales = 0;
    std::map<ClaimId, ClaimState> open;
    std::deque<ClaimId> turns;
  };

  ClaimState* find_claim(PeerId peer, ClaimId claim);
  Result<> admit(const Claim& message) const;
  void open_claim(Time now, PeerId peer, ClaimId claim, Serial serial, bool describe);
  void renew(Time now, Serial serial);
  void set_lease(Serial serial);
  void give_turn(PeerId peer, ClaimId id);
  void grant(PeerId peer, ClaimId id, ClaimState& claim);
  // Removes the claim, and returns its offer.
  Serial unclaim(PeerId peer, ClaimId claim);
  void release(const DecodePeer& peer, ClaimId claim, const Result<>& outcome,
               const std::optional<Reader>& reader = {});
  void count_reader(Serial serial, const Reader& reader, const Result<>& outcome);
  void finish(Serial serial, const Result<>& outcome);
  void end_if_idle(Serial serial);

  const Config& config_;
  Peers& peers_;
  Actions& actions_;
  std::map<Serial, Offer> offers_;
  std::unordered_map<PeerId, Claims> claims_;
  Deadlines leases_;
  std::unordered_map<std::string, Serial> by_id_;
  EarlyClaims early_;
  std::set<Serial> recently_cancelled_;  // To tell a late claim what happened.
};

}  // namespace kvlane::protocol
