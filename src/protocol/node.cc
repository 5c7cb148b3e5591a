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
  if (spec.lease == Duration()) spec.lease = config_.lease;
  const Ticket ticket{.address = config_.address,
                      .incarnation = config_.incarnation,
                      .offer = serial,
                      .nonce = spec.nonce,
                      .lease = spec.lease,
                      .request_id = spec.request_id,
                      .terms = spec.terms,
                      .catalog_bytes = spec.catalog_bytes};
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
  if (layer)
    KVLANE_TRY(check_range("layer", *layer, 0, std::ssize(config_.cache->description.layers) - 1));
  return offers_.check_ready(serial, tokens);
}

Result<> Node::grow(Serial serial, const std::optional<BlockTables>& blocks,
                    std::optional<std::int64_t> tokens) {
  return offers_.grow(serial, blocks, tokens);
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
  return pulls_.add(now, serial, std::move(spec));
}

void Node::conclude(Serial serial) { pulls_.conclude(serial); }

void Node::cancel(Serial serial) {
  offers_.cancel(serial, {ErrorKind::cancelled, "the offer was cancelled"});
  pulls_.cancel(serial, {ErrorKind::cancelled, "the request was cancelled"});
}

void Node::close() {
  closed_ = true;
  const std::string why = "the agent was closed";
  offers_.cancel_all({ErrorKind::cancelled, why});
  pulls_.cancel_all({ErrorKind::cancelled, why});
  for (const PeerId id : peers_.ids()) judge(id, Error{ErrorKind::peer_lost, why});
}

Result<SocketId> Node::accept(Time now, const std::string& address) {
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
  } else if constexpr (std::is_same_v<M, Fetch>) {
    KVLANE_TRY(peers_.open_links(peer));
    offers_.on(now, peer, message);
    return {};
  } else if constexpr (std::is_same_v<M, Relink>) {
    return links_.on(peer, message);
  } else if constexpr (kIsOneOf<M, Claim, ClaimById, Renew, Pull, Resend, Confirm, Release,
                                Unclaim>) {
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
  } else if constexpr (kIsOneOf<M, Heartbeat, Unknown>) {
    if constexpr (std::is_same_v<M, Heartbeat> && kPulls) return links_.on(now, peer, message);
    return {};  // Being heard was all.
  } else if (!peer.hello) {
    return fail(ErrorKind::corrupt, "a message came before the hello");
  } else if constexpr (std::is_same_v<M, LinkAddress>) {
    return links_.on(peer, std::move(message));
  } else if constexpr (std::is_same_v<M, LinkLost>) {
    return links_.on(now, peer, message);
  } else {
    return dispatch_by_role(now, peer, message);
  }
}

void Node::receive(Time now, SocketId socket, Message message) {
  Peer* peer = peers_.behind(socket);
  if (peer == nullptr) return;
  const PeerId id = peer->id;
  PrefillPeer* prefill = peers_.prefill(id);
  const auto* goodbye = std::get_if<Goodbye>(&message);
  if (peer->away && goodbye != nullptr &&
      (prefill == nullptr || goodbye->error.kind == ErrorKind::expired ||
       goodbye->error.kind == ErrorKind::exhausted))
    return disconnected(now, socket, goodbye->error);
  // Prefill's probe gets no other answer, and decode's try begins with a hello.
  if (peer->away && goodbye == nullptr &&
      (prefill == nullptr || !std::holds_alternative<Hello>(message)))
    return;
  const std::optional<Time> start_over = goodbye != nullptr ? std::optional(now) : std::nullopt;
  offers_.tick(now);  // A late timer doesn't stretch a lease.
  const auto handle = [&](auto& m) {
    return prefill != nullptr ? dispatch(now, *prefill, m) : dispatch(now, *peers_.decode(id), m);
  };
  Result<> verdict = peers_.heard(now, *peer, message);
  if (verdict) verdict = std::visit(handle, message);
  judge(id, verdict, start_over);
}

void Node::disconnected(Time now, SocketId socket, const Error& error, bool refused) {
  Peer* peer = peers_.behind(socket);
  if (peer == nullptr) return;
  judge(peer->id, peers_.on_broken(now, *peer, error, refused),
        refused ? std::nullopt : std::optional(now));
}

void Node::judge(PeerId id, const Result<>& verdict, std::optional<Time> start_over) {
  if (verdict) return;
  const Error& error = verdict.error();
  const Peer* peer = peers_.find(id);
  if (error.kind != ErrorKind::peer_lost) start_over.reset();
  peers_.send(id, Goodbye{error});
  if (const PrefillPeer* prefill = peers_.prefill(id)) {
    pulls_.on_peer_lost(*prefill, error, start_over.has_value());
  } else {
    offers_.on_peer_lost(*peers_.decode(id), error);
  }
  links_.forget(id);
  // An absence has been reported as it began.
  peers_.remove(id, peer->away ? std::nullopt : std::optional(peer->blame(error)));
  if (start_over) pulls_.start_over(*start_over, id);
}

void Node::link_opened(LinkId link, std::string address) {
  if (Peer* peer = peers_.find(link.peer)) links_.opened(*peer, link, std::move(address));
}

void Node::link_ready(LinkId link) {
  if (PrefillPeer* peer = peers_.prefill(link.peer)) links_.ready(*peer, link);
}

void Node::source_opened(Time now, LinkId link, Result<Source> source) {
  if (PrefillPeer* peer = peers_.prefill(link.peer))
    judge(link.peer, links_.source_opened(now, *peer, link, std::move(source)));
}

void Node::link_failed(Time now, LinkId link, const Error& error) {
  if (Peer* peer = peers_.find(link.peer)) judge(link.peer, links_.failed(now, *peer, link, error));
}

void Node::card_changed(Time now, std::int64_t card, const Result<>& state) {
  peers_.set_card(now, card, state);
  for (const PeerId id : peers_.ids())
    judge(id, links_.on_card(now, *peers_.find(id), card, state));
}

std::optional<Permit> Node::take_permit(Time now, LinkId id, const Wanted& wanted) {
  Peer* peer = peers_.find(id.peer);
  LinkState* link = peer != nullptr ? peer->links.find(id) : nullptr;
  if (link == nullptr) return std::nullopt;
  if (DecodePeer* decode = peers_.decode(id.peer)) {
    offers_.tick(now);
    auto permit = offers_.begin_gather(id, std::get<std::int64_t>(wanted));
    decode->backlog = permit.has_value();
    if (permit) ++link->chunks;
    return permit;
  }
  PrefillPeer& prefill = *peers_.prefill(id.peer);
  if (const auto* range = std::get_if<ChunkRange>(&wanted)) {
    links_.ready(prefill, id);
    ++link->chunks;
    prefill.links.delivered(*link);
    auto permit = pulls_.begin_insert(prefill, id, *range);
    if (permit) ++link->inserts;
    return permit;
  }
  return pulls_.begin_read(now, prefill, *link, std::get<std::int64_t>(wanted));
}

void Node::give_back(Time now, const Permit& permit, const Result<>& outcome,
                     const std::string& route) {
  if (permit.kind == Permit::Kind::read && !outcome && outcome.error().kind == ErrorKind::peer_lost)
    link_failed(now, permit.link, outcome.error());
  PrefillPeer* prefill = peers_.prefill(permit.link.peer);
  if (permit.kind == Permit::Kind::insert && prefill != nullptr)
    links_.inserted(now, *prefill, permit.link);
  if (permit.kind != Permit::Kind::gather) return pulls_.give_back(now, permit, outcome, route);
  if (!outcome) {
    offers_.cancel(permit.request, outcome.error());
    Peer* peer = peers_.find(permit.link.peer);
    if (LinkState* link = peer != nullptr ? peer->links.find(permit.link) : nullptr) --link->chunks;
  }
  offers_.end_gather(permit);
}

void Node::tick(Time now) {
  for (const auto& [id, error] : peers_.tick(now)) judge(id, error);
  offers_.tick(now);
  pulls_.tick(now);
  for (const LinkId link : pulls_.take_stalled(now)) {
    link_failed(now, link,
                {ErrorKind::peer_lost, "its reads stalled, and kept a request from ending"});
  }
  links_.tick(now);
}

Time Node::next_deadline() const {
  return std::min({offers_.next_deadline(), pulls_.next_deadline(), peers_.next_deadline(),
                   links_.next_deadline()});
}

}  // namespace kvlane::protocol
