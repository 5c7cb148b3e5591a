#include "protocol/node.h"

#include <algorithm>
#include <type_traits>

#include "core/error.h"
#include "core/text.h"
#include "protocol/handshake.h"

namespace kvlane::protocol {
namespace {

template <class M>
constexpr bool kFromPrefill = std::is_same_v<M, Refuse> || std::is_same_v<M, Offered> ||
                              std::is_same_v<M, Readable> || std::is_same_v<M, Confirmed>;

}  // namespace

Result<> Node::admit_request(bool needs_room) const {
  if (needs_room && requests() >= kMaxRequests) {
    return fail(ErrorKind::exhausted, "the agent has reached its limit of {} requests in flight",
                kMaxRequests);
  }
  if (closed_) return invalid("the agent is closed");
  return {};
}

Result<std::string> Node::offer(Time now, Serial serial, OfferSpec spec) {
  KVLANE_TRY(admit_request(/*needs_room=*/true));
  const Ticket ticket{.address = config_.address,
                      .incarnation = config_.incarnation,
                      .offer = serial,
                      .nonce = spec.nonce,
                      .lease = config_.lease,
                      .request_id = spec.request_id,
                      .terms = spec.terms};
  std::string text = ticket.format(config_.secret);
  offers_.tick(now);
  KVLANE_TRY(offers_.add(now, serial, std::move(spec), strong_digest(text)));
  return text;
}

Result<> Node::mark_ready(Time now, Serial serial, std::optional<std::int64_t> layer,
                          std::optional<std::int64_t> tokens) {
  offers_.tick(now);
  KVLANE_TRY(check_ready(serial, layer, tokens));
  offers_.mark_ready(now, serial, layer, tokens);
  return {};
}

Result<> Node::check_ready(Serial serial, std::optional<std::int64_t> layer,
                           std::optional<std::int64_t> tokens) const {
  KVLANE_TRY(check_range("layer", layer.value_or(0), 0,
                         std::ssize(config_.cache->description.layers) - 1));
  return offers_.check_ready(serial, tokens);
}

void Node::open_gate(Serial serial) {
  offers_.open_gate(serial);
  pulls_.open_gate(serial);
}

void Node::abort(Serial serial, const Error& error) {
  offers_.cancel(serial, error);
  pulls_.cancel(serial, error);
}

Result<> Node::pull(Time now, Serial serial, PullSpec spec) {
  // A release takes no place, and the pull of a held request takes its hold's.
  KVLANE_TRY(admit_request(!spec.is_release() && !pulls_.hold_for(spec)));
  pulls_.add(now, serial, std::move(spec));
  return {};
}

void Node::cancel(Serial serial) {
  offers_.cancel(serial, {ErrorKind::cancelled, "the offer was cancelled"});
  pulls_.cancel(serial, {ErrorKind::cancelled, "the request was cancelled"});
}

void Node::close() {
  closed_ = true;
  const std::string why = "the agent was closed";
  offers_.cancel_all({ErrorKind::cancelled, why});
  pulls_.cancel_all({ErrorKind::cancelled, why});
  for (const PeerId id : peers_.ids()) lose(id, {ErrorKind::peer_lost, why});
}

Result<PeerId> Node::accept(Time now, std::string address) {
  if (closed_) return fail(ErrorKind::peer_lost, "the agent was closed");
  return peers_.accept(now, std::move(address));
}

void Node::receive(Time now, PeerId id, Message message) {
  Peer* peer = peers_.find(id);
  if (peer == nullptr) return;
  peer->heard_at = now;
  offers_.tick(now);  // A late timer doesn't stretch a lease.
  if (const auto handled = dispatch(now, *peer, message); !handled) lose(id, handled.error());
}

Result<> Node::dispatch(Time now, Peer& peer, Message& message) {
  const auto handle = [&]<class M>(M& m) -> Result<> {
    if constexpr (std::is_same_v<M, Hello>) {
      KVLANE_TRY(peers_.on_hello(now, peer, std::move(m)));
      if (peer.dialed) pulls_.on_news(peer);
    } else if constexpr (std::is_same_v<M, Goodbye>) {
      return Error{m.error.kind, printable(m.error.message)};
    } else if constexpr (std::is_same_v<M, Challenge> || std::is_same_v<M, Proof>) {
      return only_one_has_a_secret();
    } else if constexpr (std::is_same_v<M, Heartbeat>) {
      return peers_.on_heartbeat(now, peer, m);
    } else if constexpr (std::is_same_v<M, Unknown>) {
      // Being heard was all.
    } else if (!peer.hello) {
      return fail(ErrorKind::corrupt, "a message came before the hello");
    } else if constexpr (std::is_same_v<M, LinkAddress>) {
      return peers_.on_link_address(peer, std::move(m));
    } else if (peer.dialed != kFromPrefill<M>) {
      return fail(ErrorKind::corrupt, "a message came from the wrong end of the connection");
    } else if constexpr (std::is_same_v<M, Refuse>) {
      pulls_.on_refuse(peer, m);
    } else if constexpr (std::is_same_v<M, Offered>) {
      return pulls_.on_offered(now, peer, std::move(m));
    } else if constexpr (std::is_same_v<M, Readable>) {
      pulls_.on_readable(peer, std::move(m));
    } else if constexpr (std::is_same_v<M, Confirmed>) {
      pulls_.on_confirmed(peer, m);
    } else if constexpr (std::is_same_v<M, UseScales>) {
      return Peers::on_scales(peer, std::move(m));
    } else if constexpr (std::is_same_v<M, UsePlan>) {
      return peers_.on_plan(peer, std::move(m.plan));
    } else {
      offers_.on(now, peer, m);
    }
    return {};
  };
  return std::visit(handle, message);
}

void Node::lose(PeerId id, const Error& error) {
  const Peer* peer = peers_.find(id);
  if (peer == nullptr) return;
  peers_.send(id, Goodbye{error});
  if (peer->dialed) {
    pulls_.on_peer_lost(*peer, error);
  } else {
    offers_.on_peer_lost(*peer, error);
  }
  peers_.remove(id, peer->blame(error));
}

void Node::link_opened(PeerId id, std::string address) {
  const Peer* peer = peers_.find(id);
  const bool exposed = peer != nullptr && !peer->dialed && peer->direct.possible();
  peers_.send(
      id, LinkAddress{std::move(address), exposed ? placement_of(*config_.cache) : Placement()});
}

void Node::source_opened(PeerId id, Result<Source> source) {
  Peer* peer = peers_.find(id);
  if (peer == nullptr) return;
  peer->worth_reading = source && is_worth_reading(*source, **peer->plan, *config_.cache);
  peer->source = std::move(source);
  pulls_.on_news(*peer);
}

void Node::link_failed(PeerId id, const Error& error) {
  Peer* peer = peers_.find(id);
  if (peer == nullptr) return;
  if (peer->dialed) return lose(id, error);
  // Decode may have finished and closed its link, with its releases still on their way. So prefill
  // reads on, and leaves it to decode to hang up.
  if (std::exchange(peer->link, LinkState::failed) != LinkState::failed) {
    peers_.send(id, Goodbye{error});
  }
}

std::optional<Chunk> Node::begin_gather(Time now, PeerId id, std::int64_t max_bytes) {
  offers_.tick(now);
  Peer* peer = peers_.find(id);
  if (peer == nullptr) return std::nullopt;
  auto chunk = offers_.begin_gather(id, max_bytes);
  peer->backlog = chunk.has_value();
  if (chunk) ++peer->chunks;
  return chunk;
}

void Node::drop_chunk(PeerId id) {
  if (Peer* peer = peers_.find(id)) --peer->chunks;
}

std::optional<Chunk> Node::begin_insert(PeerId id, const ChunkRange& range) {
  Peer* peer = peers_.find(id);
  if (peer == nullptr) return std::nullopt;
  ++peer->chunks;
  peer->owes_since.reset();
  return pulls_.begin_insert(*peer, range);
}

std::optional<Chunk> Node::begin_read(Time now, PeerId id, std::int64_t max_bytes) {
  Peer* peer = peers_.find(id);
  return peer == nullptr ? std::nullopt : pulls_.begin_read(now, *peer, max_bytes);
}

void Node::tick(Time now) {
  offers_.tick(now);
  pulls_.tick(now);
  for (const PeerId id : pulls_.take_stalled(now))
    lose(id, {ErrorKind::peer_lost, "its reads stalled, and kept a request from ending"});
  for (const PeerId id : peers_.tick(now)) {
    lose(id,
         fail(ErrorKind::peer_lost, "nothing was heard for {} ms", config_.peer_timeout.count()));
  }
}

Time Node::next_deadline() const {
  return std::min({offers_.next_deadline(), pulls_.next_deadline(), peers_.next_deadline()});
}

}  // namespace kvlane::protocol
