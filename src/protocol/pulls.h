// The decode side: holds and pulls. Each has one leg, and so one claim, for each of its tickets.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "protocol/actions.h"
#include "protocol/coverage.h"
#include "protocol/deadlines.h"
#include "protocol/peers.h"
#include "protocol/ticket.h"

namespace kvlane::protocol {

struct PullSpec {
  std::vector<Ticket> tickets{};
  Duration timeout{};
  bool hold = false;  // It only renews; the rest is unused.
  BlockTable blocks{};
  TokenRange tokens{};
  std::string weights_version{};
};

class Pulls {
 public:
  Pulls(const Config& config, Peers& peers, Actions& actions)
      : config_(config), peers_(peers), actions_(actions) {}

  void add(Time now, Serial serial, PullSpec spec);
  void cancel(Serial serial, const Error& reason);
  void cancel_all(const Error& reason);
  [[nodiscard]] std::size_t size() const { return requests_.size(); }

  void on_hello(const Peer& peer);
  void on_refuse(const Peer& peer, const Refuse& message);
  void on_peer_lost(const Peer& peer, const Error& error);

  // Where a chunk goes. Nothing, if it is stale, repeated or not this peer's to send.
  std::optional<Chunk> begin_insert(const Peer& peer, const ChunkRange& range);
  void end_insert(const Chunk& chunk, bool intact, const std::string& route);

  void tick(Time now);
  [[nodiscard]] Time next_deadline() const { return std::min(timeouts_.next(), renewals_.next()); }

 private:
  struct Leg {
    ClaimId claim = 0;
    PeerId peer = 0;
    bool open = false;             // Prefill may still have the claim.
    std::optional<Error> error{};  // Why the leg can supply nothing.
    Selection selection{};         // Has a plan once the peer has said hello.
    Coverage begun{};
    std::int64_t missing_bytes = 0;  // Not yet both written and verified.
  };
  struct Request {
    Serial serial = 0;
    PullSpec spec;
    std::vector<Leg> legs{};
    bool started = false;
    std::optional<Result<>> outcome{};  // Once it has one, it only waits for its inserts.
    int inserts = 0;
    std::int64_t bytes = 0;
    std::string route{};
  };
  // Names a set of tickets by the least of them.
  using HoldKey = std::tuple<Incarnation, Serial, Serial>;
  static HoldKey hold_key(const PullSpec& spec, Serial hold);

  void open_leg(Time now, Request& request, const Ticket& ticket);
  void close_leg(const Request& request, Leg& leg, const Result<>& outcome);
  // The open leg with that claim, or nulls.
  std::pair<Request*, Leg*> find_leg(PeerId peer, ClaimId claim);
  [[nodiscard]] std::vector<ClaimId> claims_on(PeerId peer) const;
  void fail_leg(PeerId peer, ClaimId claim, const Error& error);
  void take_over_hold(const PullSpec& pull);
  void schedule_renewal(Time now, const Request& request);

  // These may end the request, and so destroy it.
  void review(Request& request);
  Result<> try_start(Request& request);
  void finish(Request& request, const Result<>& outcome);
  void end_if_idle(Request& request);

  const Config& config_;
  Peers& peers_;
  Actions& actions_;
  ClaimId last_claim_ = 0;
  std::map<Serial, Request> requests_;
  std::map<std::pair<PeerId, ClaimId>, Serial> open_claims_;
  std::set<HoldKey> holds_;
  Deadlines timeouts_;
  Deadlines renewals_;
};

}  // namespace kvlane::protocol
