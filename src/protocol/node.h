// One agent's whole protocol state: events in, actions out. It has no I/O, thread, clock or
// randomness of its own, so a test can drive it through any order of events.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "protocol/actions.h"
#include "protocol/link_keeper.h"
#include "protocol/offers.h"
#include "protocol/peers.h"
#include "protocol/pulls.h"

namespace kvlane::protocol {

inline constexpr std::size_t kMaxRequests = 65536;  // In flight, of all kinds together.

class Node {
 public:
  explicit Node(Config config) : config_(std::move(config)) {}
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node() = default;

  // From the caller. After an error there will be no End for `serial`.

  // Returns the ticket.
  Result<std::string> offer(Time now, Serial serial, OfferSpec spec);
  // Of one layer, counted from the cache's first, or of all. Without `tokens`: all of the offer's.
  Result<> mark_ready(Time now, Serial serial, std::optional<std::int64_t> layer,
                      std::optional<std::int64_t> tokens);
  // Whether mark_ready would take them.
  Result<> check_ready(Serial serial, std::optional<std::int64_t> layer,
                       std::optional<std::int64_t> tokens) const;
  // Between check_ready and mark_ready: the blocks of those tokens, which a growing offer needs.
  Result<> grow(Serial serial, const std::optional<BlockTables>& blocks,
                std::optional<std::int64_t> tokens);
  Result<> pull(Time now, Serial serial, PullSpec spec);
  // A pull of weights needs no more fetches, and succeeds.
  void conclude(Serial serial);
  void open_gate(Serial serial);
  void cancel(Serial serial);
  // Ends it with that error, as for a failure of the GPU.
  void abort(Serial serial, const Error& error);
  // Cancels every request, hangs up on every peer, and refuses all new ones.
  void close();

  // From the control channel. Events for a peer that is gone are ignored, here and below.

  Result<SocketId> accept(Time now, const std::string& address);
  void receive(Time now, SocketId socket, Message message);
  // The connection has ended, or can't go on. With `refused`, nothing listens at its address.
  void disconnected(Time now, SocketId socket, const Error& error, bool refused = false);

  // From the data path.

  void link_opened(LinkId link, std::string address);
  // On decode: prefill has been heard through it.
  void link_ready(LinkId link);
  // Prefill's cache, or why pulls can't read it.
  void source_opened(Time now, LinkId link, Result<Source> source);
  void link_failed(Time now, LinkId link, const Error& error);
  // That card of this agent's is up, or else why it is down.
  void card_changed(Time now, std::int64_t card, const Result<>& state);
  // Nothing, if there is no work for that link, or if its chunk is stale or repeated.
  std::optional<Permit> take_permit(Time now, LinkId id, const Wanted& wanted);
  // Only once nothing touches the permit's range any more, even if the peer is gone. An error
  // fails the request, and means that a gathered chunk won't be sent. But a read that fails as
  // `peer_lost` is done again.
  void give_back(Time now, const Permit& permit, const Result<>& outcome, const std::string& route);

  // From the clock, no later than next_deadline(), which is Time::max() if there is none.
  void tick(Time now);
  [[nodiscard]] Time next_deadline() const;

  // What the events since the last call have asked for.
  [[nodiscard]] Actions take_actions() { return std::exchange(actions_, {}); }

  [[nodiscard]] std::size_t requests() const { return offers_.size() + pulls_.size(); }
  [[nodiscard]] std::size_t peers() const { return peers_.size(); }

 private:
  Result<> admit_request(bool needs_room) const;
  // Gives the peer up, if `verdict` is an error. With `start_over`, the claims that have got
  // nothing yet get a try with a new peer at the same address.
  void judge(PeerId id, const Result<>& verdict, std::optional<Time> start_over = {});
  template <class End, class M>
  Result<> dispatch(Time now, End& peer, M& message);
  template <class M>
  Result<> dispatch_by_role(Time now, PrefillPeer& peer, M& message);
  template <class M>
  Result<> dispatch_by_role(Time now, DecodePeer& peer, M& message);

  Config config_;
  Actions actions_;
  Peers peers_{config_, actions_};
  Offers offers_{config_, peers_, actions_};
  Pulls pulls_{config_, peers_, actions_};
  LinkKeeper links_{config_, peers_, pulls_, actions_};
  bool closed_ = false;
};

}  // namespace kvlane::protocol
