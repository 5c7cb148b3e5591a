// The prefill side: offers, their leases, and the claims that peers have on them.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>

#include "protocol/actions.h"
#include "protocol/deadlines.h"
#include "protocol/peers.h"
#include "protocol/readers.h"

namespace kvlane::protocol {

struct OfferSpec {
  OfferKey key{};
  BlockTable blocks{};
  std::int64_t num_tokens = 0;
  std::int64_t readers = 1;
  std::string weights_version{};
};

class Offers {
 public:
  Offers(const Config& config, Peers& peers, Actions& actions)
      : config_(config), peers_(peers), actions_(actions) {}

  void add(Time now, Serial serial, OfferSpec spec);
  void cancel(Serial serial, const Error& reason);
  void cancel_all(const Error& reason);
  [[nodiscard]] std::size_t size() const { return offers_.size(); }

  // From a peer that has said hello. A stale or repeated message changes nothing.
  void on(Time now, const Peer& peer, const Claim& message);
  void on(Time now, const Peer& peer, const Renew& message);
  void on(Time now, const Peer& peer, const Pull& message);
  void on(Time now, const Peer& peer, const Release& message);
  void on(Time now, const Peer& peer, const Unclaim& message);
  void on_peer_lost(const Peer& peer, const Error& error);

  // The next chunk for the peer. Its pulls take turns, so a long one doesn't starve the rest.
  std::optional<Chunk> begin_gather(PeerId peer, std::int64_t max_bytes);
  void end_gather(const Chunk& chunk);

  void tick(Time now);
  [[nodiscard]] Time next_deadline() const { return leases_.next(); }

 private:
  struct Offer {
    OfferSpec spec;
    std::set<std::pair<PeerId, ClaimId>> claims{};
    Readers readers{};
    Result<> verdict{};  // The first failure so far.
    bool over = false;   // It only waits for its gathers.
    int gathers = 0;
  };
  struct ClaimState {
    Serial offer = 0;
    bool pulled = false;
    Selection selection{};
    std::int64_t gathered_bytes = 0;
  };
  struct Claims {
    ClaimId last = 0;
    std::map<ClaimId, ClaimState> open;
    std::deque<ClaimId> turns;
  };

  ClaimState* find_claim(PeerId peer, ClaimId claim);
  Result<> admit(const Claims& claims, const Claim& message) const;
  // Removes the claim, and returns its offer.
  Serial unclaim(PeerId peer, ClaimId claim);
  void release(const Peer& peer, ClaimId claim, const Result<>& outcome);
  void finish(Serial serial, const Result<>& outcome);
  void end_if_idle(Serial serial);

  const Config& config_;
  Peers& peers_;
  Actions& actions_;
  std::map<Serial, Offer> offers_;
  std::unordered_map<PeerId, Claims> claims_;
  Deadlines leases_;
  std::set<Serial> recently_cancelled_;  // To tell a late claim what happened.
};

}  // namespace kvlane::protocol
