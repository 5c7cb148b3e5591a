#include "protocol/node.h"

#include <algorithm>
#include <type_traits>

#include "core/error.h"
#include "core/text.h"
#include "protocol/handshake.h"

namespace kvlane::protocol {
namespace {

template <class M, class... Kinds>
constexpr bool kIsOneOf = (std::is_same_v<M, Kinds> || ...);

Error from_the_wrong_end() {
  return fail(ErrorKind::corrupt, "a message came from the wrong end of the connection");
}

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

Result<PeerId> Node::accept(Time now, const std::string& address) {
  if (closed_) return fail(ErrorKind::peer_lost, "the agent was closed");
  return peers_.accept(now, address);
}

template <class M>
Result<> Node::dispatch_by_role(Time now, PrefillPeer& peer, M& message) {
  if constexpr (std::is_same_v<M, Offered>) {
    return pulls_.on_offered(now, peer, std::move(message));
  } else if constexpr (kIsOneOf<M, Refuse, Readable, Confirmed>) {
    pulls_.on(peer, std::move(message));
    return {};
  } else {
    return from_the_wrong_end();
  }
}

template <class M>
Result<> Node::dispatch_by_role(Time now, DecodePeer& peer, M& message) {
  if constexpr (std::is_same_v<M, UseScales>) {
    return Peers::on_scales(peer, std::move(message));
  } else if constexpr (std::is_same_v<M, UsePlan>) {
    return peers_.on_plan(peer, std::move(message.plan));
  } else if constexpr (kIsOneOf<M, Claim, ClaimById, Renew, Pull, Confirm, Release, Unclaim>) {
    offers_.on(now, peer, message);
    return {};
  } else {
    return from_the_wrong_end();
  }
}

template <class End, class M>
Result<> Node::dispatch(Time now, End& peer, M& message) {
  constexpr bool kPulls = std::is_same_v<End, PrefillPeer>;
  if constexpr (std::is_same_v<M, Hello>) {
    KVLANE_TRY(peers_.on_hello(now, peer, std::move(message)));
    if constexpr (kPulls) pulls_.on_news(peer);
    return {};
  } else if constexpr (std::is_same_v<M, Goodbye>) {
    return Error{message.error.kind, printable(message.error.message)};
  } else if constexpr (kIsOneOf<M, Challenge, Proof>) {
    return only_one_has_a_secret();
  } else if constexpr (std::is_same_v<M, Heartbeat> && kPulls) {
    return peers_.on_heartbeat(now, peer, message);
  } else if constexpr (kIsOneOf<M, Heartbeat, Unknown>) {
    return {};  // Being heard was all.
  } else if (!peer.hello) {
    return fail(ErrorKind::corrupt, "a message came before the hello");
  } else if constexpr (std::is_same_v<M, LinkAddress>) {
    return peers_.on_link_address(peer, std::move(message));
  } else {
    return dispatch_by_role(now, peer, message);
  }
}

void Node::receive(Time now, PeerId id, Message message) {
  Peer* peer = peers_.find(id);
  if (peer == nullptr) return;
  peer->heard_at = now;
  offers_.tick(now);  // A late timer doesn't stretch a lease.
  const auto handle = [&](auto& m) {
    PrefillPeer* prefill = peers_.prefill(id);
    return prefill != nullptr ? dispatch(now, *prefill, m) : dispatch(now, *peers_.decode(id), m);
  };
  if (const auto handled = std::visit(handle, message); !handled) lose(id, handled.error());
}

void Node::lose(PeerId id, const Error& error) {
  const Peer* peer = peers_.find(id);
  if (peer == nullptr) return;
  peers_.send(id, Goodbye{error});
  if (const PrefillPeer* prefill = peers_.prefill(id)) {
    pulls_.on_peer_lost(*prefill, error);
  } else {
    offers_.on_peer_lost(*peers_.decode(id), error);
  }
  peers_.remove(id, peer->blame(error));
}

void Node::link_opened(LinkId link, std::string address) {
  const DecodePeer* decode = peers_.decode(link.peer);
  const bool exposed = decode != nullptr && decode->terms.direct();
  peers_.send(link.peer,
              LinkAddress{std::move(address), exposed ? placement_of(*config_.cache) : Placement(),
                          link.index});
}

void Node::source_opened(PeerId id, Result<Source> source) {
  PrefillPeer* peer = peers_.prefill(id);
  if (peer == nullptr) return;
  PullBinding& binding = peer->binding;
  binding.worth_reading = source && is_worth_reading(*source, **binding.plan, *config_.cache);
  binding.source = std::move(source);
  pulls_.on_news(*peer);
}

void Node::link_failed(LinkId link, const Error& error) {
  DecodePeer* decode = peers_.decode(link.peer);
  if (decode == nullptr) return lose(link.peer, error);
  // Decode may have finished and closed its link, with its releases still on their way. So prefill
  // reads on, and leaves it to decode to hang up.
  if (decode->links.fail()) peers_.send(link.peer, Goodbye{error});
}

std::optional<Permit> Node::take_permit(Time now, LinkId link, const Wanted& wanted) {
  if (DecodePeer* decode = peers_.decode(link.peer)) {
    offers_.tick(now);
    auto permit = offers_.begin_gather(link, std::get<std::int64_t>(wanted));
    decode->backlog = permit.has_value();
    if (permit) decode->links.count_chunks(link.index, 1);
    return permit;
  }
  PrefillPeer* prefill = peers_.prefill(link.peer);
  if (prefill == nullptr) return std::nullopt;
  if (const auto* range = std::get_if<ChunkRange>(&wanted)) {
    prefill->links.count_chunks(link.index, 1);
    return pulls_.begin_insert(*prefill, link, *range);
  }
  return pulls_.begin_read(now, *prefill, link, std::get<std::int64_t>(wanted));
}

void Node::give_back(Time now, const Permit& permit, const Result<>& outcome,
                     const std::string& route) {
  if (permit.kind != Permit::Kind::gather) return pulls_.give_back(now, permit, outcome, route);
  if (!outcome) {
    offers_.cancel(permit.request, outcome.error());
    if (Peer* peer = peers_.find(permit.link.peer)) peer->links.count_chunks(permit.link.index, -1);
  }
  offers_.end_gather(permit);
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
