// The decode side: holds and pulls, and their claims.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "protocol/actions.h"
#include "protocol/deadlines.h"
#include "protocol/peers.h"
#include "protocol/pull_request.h"

namespace kvlane::protocol {

class Pulls {
 public:
  Pulls(const Config& config, Peers& peers, Actions& actions)
      : config_(config), peers_(peers), actions_(actions) {}

  // It fails only for a fetch whose pull is over.
  Result<> add(Time now, Serial serial, PullSpec spec);
  void conclude(Serial serial);
  void open_gate(Serial serial);
  void cancel(Serial serial, const Error& reason);
  void cancel_all(const Error& reason);
  // The hold that this pull would take over.
  [[nodiscard]] std::optional<Serial> hold_for(const PullSpec& pull) const;
  [[nodiscard]] std::size_t size() const { return requests_.size(); }

  // Its hello has come, or its link has tried to open its pool.
  void on_news(const PrefillPeer& peer);
  // An error means that the connection must be given up.
  Result<> on_offered(Time now, PrefillPeer& peer, Offered message);
  void on(const PrefillPeer& peer, const Refuse& message);
  void on(PrefillPeer& peer, Readable message);
  void on(const PrefillPeer& peer, const Confirmed& message);
  // After the link has been closed: asks again for what it hadn't delivered.
  void on_link_lost(const PrefillPeer& peer, std::int64_t link);
  // With `spare`, claims that have got nothing yet are left for start_over, which must be
  // called once the peer has been removed.
  void on_peer_lost(const PrefillPeer& peer, const Error& error, bool spare);
  void start_over(Time now, PeerId removed);

  // Where a chunk goes. Nothing, if it is stale, repeated or not this peer's to send.
  std::optional<Permit> begin_insert(const PrefillPeer& peer, LinkId link, const ChunkRange& range);
  // The next range to read from the peer. Its pulls take turns.
  std::optional<Permit> begin_read(Time now, PrefillPeer& peer, const LinkState& link,
                                   std::int64_t max_bytes);
  void give_back(Time now, const Permit& permit, const Result<>& outcome, const std::string& route);

  void tick(Time now);
  // The links whose reads keep a request from ending, and which must be given up.
  std::vector<LinkId> take_stalled(Time now);
  [[nodiscard]] Time next_deadline() const {
    return std::min({timeouts_.next(), renewals_.next(), stalls_.next()});
  }

 private:
  using Request = PullRequest;
  // Names a set of tickets by the least of them.
  using HoldKey = std::pair<OfferKey, Serial>;
  static HoldKey hold_key(const PullSpec& spec, Serial hold);

  void open_leg(Time now, Request& request, Leg& leg);
  void close_leg(const Request& request, Leg& leg, const Result<>& outcome);
  // The open leg with that claim, or nulls.
  std::pair<Request*, Leg*> find_leg(PeerId peer, ClaimId claim);
  [[nodiscard]] std::vector<ClaimId> claims_on(PeerId peer) const;
  void fail_leg(PeerId peer, ClaimId claim, const Error& error);
  void schedule_renewal(Time now, Request& request);

  bool goes_direct(const Leg& leg, PrefillPeer& peer);
  Result<> take_tables(const Request& request, Leg& leg, const PrefillPeer& peer, Tables tables);
  void give_turn(PrefillPeer& peer, Leg& leg);
  void end_read(Time now, const Permit& permit, Leg& leg);
  void ask_to_confirm(Leg& leg);
  void watch_links(const PrefillPeer& peer, Time after);
  void watch_reads(const Request& request);

  // These may end the request, and so destroy it.
  void review(Request& request);
  void ask(Request& request);
  void fetch(Request& request, const FetchSpec& spec);
  void count(Request& request, Leg& leg, std::span<const PayloadRange> verified);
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
  Deadlines stalls_;  // By peer.
};

}  // namespace kvlane::protocol
