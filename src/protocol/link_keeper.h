// Brings a peer's links up, watches them, and replaces those that are lost. Decode takes the
// decisions, and prefill follows. An error from a method means that the peer must be given up.
#pragma once

#include <cstdint>
#include <string>

#include "protocol/deadlines.h"
#include "protocol/peers.h"
#include "protocol/pulls.h"

namespace kvlane::protocol {

class LinkKeeper {
 public:
  LinkKeeper(const Config& config, Peers& peers, Pulls& pulls, Actions& actions)
      : config_(config), peers_(peers), pulls_(pulls), actions_(actions) {}

  // From the peer.
  Result<> on(Peer& peer, LinkAddress message);
  Result<> on(Time now, Peer& peer, const LinkLost& message);
  Result<> on(DecodePeer& peer, const Relink& message);
  Result<> on(Time now, PrefillPeer& peer, const Heartbeat& heartbeat);

  // From the data path. A link that has been closed is ignored, except that its inserts end.
  void opened(Peer& peer, LinkId id, std::string address);
  void ready(PrefillPeer& peer, LinkId id);
  Result<> source_opened(Time now, PrefillPeer& peer, LinkId id, Result<Source> source);
  void inserted(Time now, PrefillPeer& peer, LinkId id);
  Result<> failed(Time now, Peer& peer, LinkId id, const Error& error);

  // `state` says why that card of this agent's is down.
  Result<> on_card(Time now, Peer& peer, std::int64_t card, const Result<>& state);

  void tick(Time now);
  [[nodiscard]] Time next_deadline() const { return retries_.next(); }
  void forget(PeerId peer) { retries_.clear(peer); }

 private:
  // After a `lasting` error, links that have never worked get no further try.
  Result<> replace(Time now, PrefillPeer& peer, LinkState& link, const Error& error, bool lasting);
  void close(Peer& peer, LinkState& link, const Error& error);
  void retry_due(Time now, PrefillPeer& peer);

  const Config& config_;
  Peers& peers_;
  Pulls& pulls_;
  Actions& actions_;
  Deadlines retries_;  // By peer.
};

}  // namespace kvlane::protocol
