#include "protocol/link_keeper.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::protocol {
namespace {

using Stage = LinkState::Stage;

// After so many failures in a row, a link is in trouble that is unlikely to pass.
constexpr int kTries = 3;
// For links that have never worked, which is likelier a wrong setting than a loss.
constexpr Duration kFirstPatience{2000};

// None after the first failure, and then twice as long each time.
Duration pause_after(int failures, Duration lease) {
  if (failures <= 1) return {};
  return std::min(
      {Duration(10 << std::min(failures, 10)), Duration(1000), lease / 10 + Duration(1)});
}

// The peer can't be trusted, or another link would fail in the same way. Once a link has worked,
// the two sides' settings are known to fit, and it is only some card that doesn't.
bool is_final(const Error& error, const Links& links) {
  if (error.kind == ErrorKind::corrupt || error.kind == ErrorKind::denied) return true;
  return !links.were_ready && error.kind != ErrorKind::peer_lost && error.kind != ErrorKind::io &&
         error.kind != ErrorKind::exhausted;
}

// Decode's copies read chunks in prefill's own slots, for as long as its GPU keeps them waiting. So
// prefill keeps a lost link's end until the relink, which decode sends after those copies.
bool copies_outlast_link(const Peer& peer) { return peer.terms.device_ring; }

// Otherwise a link may take any card of this agent's that is up.
bool keeps_to_cards(const Peer& peer) { return peer.terms.cards > 1 && !peer.terms.same_host; }

std::int64_t card_of(const Peer& peer, const LinkState& link) {
  return link.id.index % peer.terms.cards;
}

Result<> check_outage(Time now, const Peer& peer) {
  const std::optional<Outage>& outage = peer.links.outage;
  if (!outage) return {};
  if (!peer.links.were_ready && now - outage->since >= std::min(kFirstPatience, peer.lease))
    return outage->why;
  if (now - outage->since < peer.lease) return {};
  return fail(ErrorKind::peer_lost, "no data link has worked for the lease of {} ms: {}",
              peer.lease.count(), outage->why.message);
}

}  // namespace

Result<> LinkKeeper::on(Peer& peer, LinkAddress message) {
  const LinkId id{peer.id, message.link, message.epoch};
  LinkState* link = peer.links.find(id);
  if (link == nullptr && id.index < std::ssize(peer.links.all)) return {};
  if (link == nullptr || link->stage > Stage::opened)
    return fail(ErrorKind::corrupt, "a link address came out of turn");
  PrefillPeer* prefill = peers_.prefill(peer.id);
  if (prefill != nullptr) {
    // Block tables are checked against one link's view of the cache, and then used with any.
    std::optional<Placement>& placement = prefill->binding.placement;
    if (!placement) placement = message.placement;
    if (placement != message.placement) return fail(ErrorKind::corrupt, "its cache has moved");
  }
  if (link->stage == Stage::asked)
    actions_.emplace_back(OpenLink{id, /*sender=*/false, peer.terms});
  // A peer that can't heal doesn't say when it is ready.
  link->stage = peer.terms.heals ? Stage::connected : Stage::ready;
  ConnectLink connect{id, std::move(message.address), {}, std::move(message.placement)};
  if (prefill != nullptr && peer.terms.direct()) connect.source = peer.hello->cache;
  actions_.emplace_back(std::move(connect));
  return {};
}

Result<> LinkKeeper::on(Time now, Peer& peer, const LinkLost& message) {
  return failed(now, peer, {peer.id, message.link, message.epoch},
                {message.error.kind, printable(message.error.message.substr(0, kMaxLabelBytes))});
}

Result<> LinkKeeper::on(DecodePeer& peer, const Relink& message) {
  if (!peer.terms.heals || message.link >= std::ssize(peer.links.all))
    return fail(ErrorKind::corrupt, "it asked for a link that wasn't agreed on");
  LinkState& link = peer.links.all[message.link];
  if (link.stage != Stage::closed || message.epoch <= link.id.epoch)
    return fail(ErrorKind::corrupt, "a relink came out of turn");
  if (link.has_end()) actions_.emplace_back(CloseLink{link.id});
  link = {{peer.id, message.link, message.epoch}};
  actions_.emplace_back(OpenLink{link.id, /*sender=*/true, peer.terms});
  return {};
}

// A transport needn't notice that its link is broken. A busy link must not hide a dead one, so
// each has its own account.
Result<> LinkKeeper::on(Time now, PrefillPeer& peer, const Heartbeat& heartbeat) {
  const std::vector sent = peer.terms.heals ? heartbeat.by_link : std::vector{heartbeat.chunks};
  std::uint64_t all_sent = 0;  // Unsigned, since a peer's numbers may overflow it.
  for (const std::int64_t chunks : sent) all_sent += static_cast<std::uint64_t>(chunks);
  const bool backlog = std::cmp_greater(heartbeat.chunks, all_sent);
  const auto& source = peer.binding.source;
  const bool mapped = source && *source && (*source)->mapped;
  for (LinkState& link : peer.links.all) {
    if (link.stage < Stage::connected || link.id.index >= std::ssize(sent)) continue;
    const bool awaited = link.stage != Stage::ready && !mapped;
    if (link.is_overdue(now, sent[link.id.index], backlog || awaited, config_.peer_timeout)) {
      const Error mute =
          fail(ErrorKind::peer_lost,
               "the data link delivered nothing for {} ms, though the control connection works; "
               "check that the transport's own ports can be reached",
               config_.peer_timeout.count());
      // Beside a mapped cache, a link may have lost its greeting long before anyone needed it.
      KVLANE_TRY(replace(now, peer, link, mute, /*lasting=*/!mapped || link.failures != 0));
    } else if (!link.owes_since) {
      peer.links.delivered(link);
    }
  }
  return check_outage(now, peer);
}

void LinkKeeper::opened(Peer& peer, LinkId id, std::string address) {
  if (peer.links.find(id) == nullptr) return;
  const bool exposed = peers_.decode(peer.id) != nullptr && peer.terms.direct();
  peers_.send(peer.id,
              LinkAddress{std::move(address), exposed ? placement_of(*config_.cache) : Placement(),
                          id.index, id.epoch});
}

void LinkKeeper::ready(PrefillPeer& peer, LinkId id) {
  LinkState* link = peer.links.find(id);
  if (link == nullptr || link->stage != Stage::connected) return;
  link->stage = Stage::ready;
  link->owes_since.reset();
  peer.links.were_ready = true;
  if (id.epoch != 0) actions_.emplace_back(Resumed{Resumed::What::link});
  if (!peer.turns.empty()) actions_.emplace_back(WakeLinks{peer.id});
}

// The first link to try speaks for all. Another of the first links that can't read still takes
// chunks, but one that replaces a link must do what that did.
Result<> LinkKeeper::source_opened(Time now, PrefillPeer& peer, LinkId id, Result<Source> source) {
  PullBinding& binding = peer.binding;
  if (peer.links.find(id) == nullptr) return {};
  if (!binding.source) {
    binding.worth_reading =
        source && binding.plan && is_worth_reading(*source, **binding.plan, *config_.cache);
    binding.source = std::move(source);
    pulls_.on_news(peer);
    return {};
  }
  const Result<Source>& first = *binding.source;
  if (!first || (source ? source->mapped == first->mapped : id.epoch == 0)) return {};
  return failed(now, peer, id,
                fail(ErrorKind::io, "a new link can't reach the peer's cache as the last did{}",
                     source ? "" : ": " + source.error().message));
}

void LinkKeeper::inserted(Time now, PrefillPeer& peer, LinkId id) {
  LinkState& link = peer.links.all[id.index];
  if (--link.inserts == 0 && link.stage == Stage::closed) retry_due(now, peer);
}

Result<> LinkKeeper::failed(Time now, Peer& peer, LinkId id, const Error& error) {
  LinkState* link = peer.links.find(id);
  if (link == nullptr) return {};
  if (PrefillPeer* prefill = peers_.prefill(peer.id))
    return replace(now, *prefill, *link, error, /*lasting=*/error.kind == ErrorKind::exhausted);
  // Decode may have finished and closed its link, with its releases still on their way. So prefill
  // reads on, and leaves it to decode to hang up.
  close(peer, *link, error);
  return {};
}

void LinkKeeper::close(Peer& peer, LinkState& link, const Error& error) {
  const bool keeps_end = copies_outlast_link(peer) && peers_.decode(peer.id) != nullptr;
  if (link.has_end() && !keeps_end) actions_.emplace_back(CloseLink{link.id});
  link = {.id = link.id,
          .stage = Stage::closed,
          .keeps_end = keeps_end,
          .inserts = link.inserts,
          .failures = link.failures};
  peers_.send(peer.id, peer.terms.heals ? Message(LinkLost{link.id.index, link.id.epoch, error})
                                        : Goodbye{error});
}

Result<> LinkKeeper::replace(Time now, PrefillPeer& peer, LinkState& link, const Error& error,
                             bool lasting) {
  if (!peer.terms.heals || is_final(error, peer.links)) return error;
  Links& links = peer.links;
  if (link.stage == Stage::ready && !link.owes_since) links.outage.reset();
  ++link.failures;
  if (std::ranges::count(links.all, 0, &LinkState::failures) == 0) {
    if (lasting && !links.were_ready) return error;
    links.outage = Outage{links.outage ? links.outage->since : now, error};
  }
  KVLANE_TRY(check_outage(now, peer));
  if (link.failures == kTries) {
    actions_.emplace_back(Warn{fmt::format("peer {}: link {} keeps failing: {}", peer.address,
                                           link.id.index, error.message)});
  }

  // Its first chunks may have been sent before decode has heard that it is ready.
  const bool may_have_lost_chunks = link.stage >= Stage::connected;
  close(peer, link, error);
  if (may_have_lost_chunks) pulls_.on_link_lost(peer, link.id.index);
  link.retry_at = now + pause_after(link.failures, peer.lease);
  retry_due(now, peer);
  return {};
}

void LinkKeeper::retry_due(Time now, PrefillPeer& peer) {
  Time next = Time::max();
  for (LinkState& link : peer.links.all) {
    const bool waits_for_card = keeps_to_cards(peer) && peers_.is_down(card_of(peer, link));
    const bool waits_for_copies = copies_outlast_link(peer) && link.inserts != 0;
    if (link.stage != Stage::closed || waits_for_card || waits_for_copies) continue;
    if (link.retry_at > now) {
      next = std::min(next, link.retry_at);
      continue;
    }
    link.stage = Stage::asked;
    peers_.send(peer.id, Relink{link.id.index, ++link.id.epoch});
  }
  retries_.clear(peer.id);
  if (next != Time::max()) retries_.set(peer.id, next);
}

Result<> LinkKeeper::on_card(Time now, Peer& peer, std::int64_t card, const Result<>& state) {
  // On one host a link may well do without the card, and there is no other to move to.
  if (!peer.terms.heals || (peer.terms.same_host && config_.capacity.cards == 1)) return {};
  for (LinkState& link : peer.links.all) {
    if (keeps_to_cards(peer) && card_of(peer, link) != card) continue;
    link.retry_at = now;
    if (!state) KVLANE_TRY(failed(now, peer, link.id, state.error()));
    // It may have moved to a spare card meanwhile.
    if (state && !keeps_to_cards(peer) && link.stage >= Stage::connected)
      KVLANE_TRY(failed(now, peer, link.id, {ErrorKind::peer_lost, "its own card is back"}));
  }
  if (PrefillPeer* prefill = peers_.prefill(peer.id)) retry_due(now, *prefill);
  return {};
}

void LinkKeeper::tick(Time now) {
  while (const auto id = retries_.pop_due(now)) retry_due(now, *peers_.prefill(*id));
}

}  // namespace kvlane::protocol
