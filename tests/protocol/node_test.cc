// The state machines, with no I/O and no clock. A pull here is 8 tokens: 8 chunks of 128 bytes.
#include <algorithm>

#include "protocol/ticket.h"
#include "tests/protocol/network.h"

namespace kvlane::test {
namespace {

using namespace std::chrono_literals;
using enum ErrorKind;
using protocol::ChunkRange;

class Protocol : public testing::Test, protected Network {
 protected:
  Host& prefill_ = add();
  Host& decode_ = add();
};

TEST_F(Protocol, APullEndsOnItsLastByteAndTheOfferAfterIt) {
  const auto [offered, ticket] = offer(prefill_);
  const auto pulled = pull(decode_, {ticket});
  auto ranges = gather(prefill_, decode_);
  ASSERT_EQ(ranges.size(), 8U);
  std::ranges::reverse(ranges);
  for (const ChunkRange& range : ranges) {
    EXPECT_TRUE(running(pulled));
    EXPECT_TRUE(running(offered));
    EXPECT_TRUE(insert(prefill_, decode_, range));
    EXPECT_FALSE(insert(prefill_, decode_, range));
  }
  EXPECT_TRUE(outcome(pulled));
  EXPECT_TRUE(outcome(offered));
  EXPECT_EQ(prefill_.node.requests() + decode_.node.requests(), 0U);
}

TEST_F(Protocol, RepeatedMessagesCountOnce) {
  repeat_requests = true;
  const auto [offered, ticket] = offer(prefill_, {.readers = 2});
  const auto first = pull(decode_, {ticket});
  const auto ranges = gather(prefill_, decode_);
  EXPECT_EQ(ranges.size(), 8U);
  for (const ChunkRange& range : ranges) insert(prefill_, decode_, range);
  EXPECT_TRUE(outcome(first));
  EXPECT_TRUE(running(offered));
  pull(decode_, {ticket}, {.skip_tokens = 8});
  EXPECT_TRUE(outcome(offered));
}

TEST_F(Protocol, AChunkThatDoesNotFitFailsOnlyItsPull) {
  const auto bystander = pull(decode_, {offer(prefill_).second});
  const auto its_ranges = gather(prefill_, decode_);
  for (const auto& [offset, bytes] :
       {std::pair{-1L, 2L}, {1000L, 25L}, {64L, 128L}, {128L, 0L}, {INT64_MAX, INT64_MAX}}) {
    const auto pulled = pull(decode_, {offer(prefill_).second});
    const ChunkRange first = gather(prefill_, decode_).front();
    ASSERT_TRUE(insert(prefill_, decode_, first));
    EXPECT_FALSE(insert(prefill_, decode_, {first.claimant, first.claim, offset, bytes}));
    EXPECT_TRUE(fails(outcome(pulled), corrupt, "doesn't fit"));
  }
  for (const ChunkRange& range : its_ranges) insert(prefill_, decode_, range);
  EXPECT_TRUE(outcome(bystander));
}

TEST_F(Protocol, ChunksFromAnotherPeerOrForAnotherIncarnationAreIgnored) {
  Host& other = add();
  pull(decode_, {offer(other).second});
  const auto pulled = pull(decode_, {offer(prefill_).second});
  ChunkRange range = gather(prefill_, decode_).front();
  EXPECT_FALSE(insert(other, decode_, range));
  ++range.claimant;
  EXPECT_FALSE(insert(prefill_, decode_, range));
  EXPECT_TRUE(running(pulled));
}

TEST_F(Protocol, ABadChecksumFailsThePullAndWaives) {
  const auto [offered, ticket] = offer(prefill_);
  const auto pulled = pull(decode_, {ticket});
  const auto ranges = gather(prefill_, decode_);
  insert(prefill_, decode_, ranges[0], /*intact=*/false);
  EXPECT_FALSE(insert(prefill_, decode_, ranges[1]));
  EXPECT_TRUE(fails(outcome(pulled), corrupt, "checksum"));
  EXPECT_TRUE(fails(outcome(offered), corrupt, "its pull failed"));
}

TEST_F(Protocol, ACancelledPullEndsOnlyAfterTheInsertInProgress) {
  const auto [offered, ticket] = offer(prefill_);
  const auto pulled = pull(decode_, {ticket});
  const auto ranges = gather(prefill_, decode_);
  const auto chunk = decode_.node.take_permit(now(), link(prefill_, decode_).second, ranges[0]);
  ASSERT_TRUE(chunk);
  decode_.node.cancel(pulled);
  EXPECT_TRUE(running(pulled));
  EXPECT_FALSE(insert(prefill_, decode_, ranges[1]));
  decode_.node.give_back(now(), *chunk, {}, "");
  EXPECT_TRUE(fails(outcome(pulled), cancelled));
  EXPECT_TRUE(fails(outcome(offered), cancelled));
}

TEST_F(Protocol, ACancelledOfferEndsOnlyAfterTheGatherInProgress) {
  const auto [offered, ticket] = offer(prefill_);
  const auto pulled = pull(decode_, {ticket});
  const auto chunk = prefill_.node.take_permit(now(), link(prefill_, decode_).first, 128);
  ASSERT_TRUE(chunk);
  prefill_.node.cancel(offered);
  EXPECT_TRUE(running(offered));
  EXPECT_TRUE(gather(prefill_, decode_).empty());
  EXPECT_TRUE(fails(outcome(pulled), cancelled));
  prefill_.node.give_back(now(), *chunk, {}, "");
  EXPECT_TRUE(fails(outcome(offered), cancelled));
  EXPECT_TRUE(fails(outcome(pull(decode_, {ticket})), cancelled));
}

TEST_F(Protocol, ALeaseLapsesOnTimeAndHeartbeatsRenewNothing) {
  const auto [held, held_ticket] = offer(prefill_);
  const auto holding = hold(decode_, {held_ticket});
  pass(5s);
  const auto [abandoned, ticket] = offer(prefill_);
  pass(kLease - 1ms);
  EXPECT_TRUE(running(abandoned));
  pass(1ms);
  EXPECT_TRUE(fails(outcome(abandoned), expired, "300 ms"));
  EXPECT_TRUE(fails(outcome(pull(decode_, {ticket})), expired));

  EXPECT_TRUE(running(held));
  const auto pulled = pull(decode_, {held_ticket});
  EXPECT_TRUE(outcome(holding));
  pass(5s);
  transfer(prefill_, decode_);
  EXPECT_TRUE(outcome(pulled));
  EXPECT_TRUE(outcome(held));
}

TEST_F(Protocol, AnOfferWithALeaseOfItsOwnIsNeverSaidToHaveTheAgents) {
  const auto [offered, ticket] = offer(prefill_, {.lease_seconds = 2});
  pass(2s);
  EXPECT_TRUE(fails(outcome(offered), expired, "lease of 2000 ms lapsed"));
  EXPECT_TRUE(fails(outcome(pull(decode_, {ticket})), expired, "its lease lapsed"));
}

TEST_F(Protocol, NothingIsGatheredPastTheLeaseEvenIfTheTimerIsLate) {
  const auto [offered, ticket] = offer(prefill_);
  const auto pulled = pull(decode_, {ticket});
  const auto id = link(prefill_, decode_).first;
  EXPECT_FALSE(prefill_.node.take_permit(now() + kLease * 4 / 3, id, 128));
  EXPECT_TRUE(fails(outcome(offered), expired));
  EXPECT_TRUE(fails(outcome(pulled), expired));
}

TEST_F(Protocol, ACancelledHoldStopsRenewingButDoesNotWaive) {
  const auto [offered, ticket] = offer(prefill_);
  const auto holding = hold(decode_, {ticket});
  pass(1s);
  decode_.node.cancel(holding);
  EXPECT_TRUE(fails(outcome(holding), cancelled));
  EXPECT_TRUE(running(offered));
  pass(kLease);
  EXPECT_TRUE(fails(outcome(offered), expired));
}

TEST_F(Protocol, AHoldEndsWithItsOfferOrItsTimeout) {
  const auto [offered, ticket] = offer(prefill_);
  const auto first = hold(decode_, {ticket});
  const auto second = hold(decode_, {offer(prefill_).second});
  pass(1s);
  prefill_.node.cancel(offered);
  EXPECT_TRUE(fails(outcome(first), cancelled));
  pass(59s);
  EXPECT_TRUE(fails(outcome(second), timed_out));
}

TEST_F(Protocol, APullTimesOutAndWaives) {
  const auto [offered, ticket] = offer(prefill_);
  const auto pulled = pull(decode_, {ticket}, {.timeout_seconds = 2});
  pass(1999ms);
  EXPECT_TRUE(running(pulled));
  pass(1ms);
  EXPECT_TRUE(fails(outcome(pulled), timed_out, "2000 ms"));
  EXPECT_TRUE(fails(outcome(offered), timed_out));
}

TEST_F(Protocol, AnEmptyPullReleasesTheOfferAndNeedsNoPeer) {
  const auto [offered, ticket] = offer(prefill_);
  EXPECT_TRUE(outcome(pull(decode_, {ticket}, {.skip_tokens = 8})));
  EXPECT_TRUE(outcome(offered));
  EXPECT_TRUE(outcome(pull(decode_, {"kv1/gone:1/1/1/1/1/1/r/8/0/0/0/2/1/0/0/"}, {}, 0)));
}

TEST_F(Protocol, MismatchesFailBothSidesByName) {
  const auto check = [&](Host& decode, const PullOptions& options, int tokens, const char* words) {
    const auto [offered, ticket] = offer(prefill_);
    EXPECT_TRUE(fails(outcome(pull(decode, {ticket}, options, tokens)), mismatch, words));
    EXPECT_TRUE(fails(outcome(offered), mismatch, words));
    EXPECT_TRUE(gather(prefill_, decode).empty());
  };
  check(decode_, {.weights_version = "b"}, 8, R"("" in the offer and "b" in the pull)");
  check(decode_, {}, 9, "9 tokens, but only 8");
  check(add({.head_size = 4}), {}, 8, "peer host:0: layer 0: plane 0: head size is 8 there and 4");
  check(add({.layers = 3}), {}, 8, "layers is 2 there and 3 here");
}

TEST_F(Protocol, AnAlteredTicketIsDeniedAndLeavesTheOfferAlone) {
  const auto [offered, text] = offer(prefill_);
  protocol::Ticket ticket = must(protocol::Ticket::parse(text));
  ++ticket.nonce[1];
  EXPECT_TRUE(fails(outcome(pull(decode_, {ticket.format()})), denied));
  pull(decode_, {ticket.format()}, {.skip_tokens = 8});
  EXPECT_TRUE(running(offered));
}

TEST_F(Protocol, AfterARestartOldTicketsFailAndNewOnesWork) {
  const std::string old_ticket = offer(prefill_).second;
  Host& restarted = add({}, prefill_.address);
  const std::string new_ticket = offer(restarted).second;
  EXPECT_TRUE(fails(outcome(pull(decode_, {old_ticket})), expired, "is gone"));
  const auto pulled = pull(decode_, {new_ticket});
  transfer(restarted, decode_);
  EXPECT_TRUE(outcome(pulled));
}

TEST_F(Protocol, AFrozenPeerIsLostAtTheTimeoutAndAQuietOneIsNot) {
  pull(decode_, {offer(prefill_).second}, {.skip_tokens = 8});
  pass(60s);
  EXPECT_EQ(decode_.node.peers(), 1U);
  const auto pulled = pull(decode_, {offer(prefill_).second});
  prefill_.frozen = true;
  pass(kPeerTimeout / 2);
  EXPECT_TRUE(running(pulled));
  pass(kPeerTimeout / 2);
  EXPECT_TRUE(fails(outcome(pulled), peer_lost, "nothing was heard"));
}

TEST_F(Protocol, ARankCanStartOnlyAsManyPullsAsTheOfferHasReaders) {
  const auto [offered, ticket] = offer(prefill_);
  const auto first = pull(decode_, {ticket});
  EXPECT_TRUE(fails(outcome(pull(decode_, {ticket})), expired, "all 1 readers"));
  transfer(prefill_, decode_);
  EXPECT_TRUE(outcome(first) && outcome(offered));
}

TEST_F(Protocol, PeersAreLimited) {
  const auto pulled = pull(decode_, {offer(prefill_).second});
  settle();
  for (std::size_t i = 1; i < protocol::kMaxPeers; ++i) must(prefill_.node.accept(now(), "caller"));
  EXPECT_TRUE(fails(prefill_.node.accept(now(), "caller"), exhausted, "limit of 4096 peers"));
  EXPECT_TRUE(fails(outcome(pull(prefill_, {offer(decode_).second})), exhausted, "4096 peers"));
  transfer(prefill_, decode_);
  EXPECT_TRUE(outcome(pulled));
}

TEST_F(Protocol, AReleaseStillCountsAfterTheLinkHasFailed) {
  const auto [offered, ticket] = offer(prefill_);
  pull(decode_, {ticket});
  const auto ranges = gather(prefill_, decode_);
  const auto id = link(prefill_, decode_).first;
  for (const ChunkRange& range : ranges) insert(prefill_, decode_, range);
  prefill_.node.link_failed(now(), id, {peer_lost, "reset"});
  EXPECT_TRUE(outcome(offered));
}

TEST_F(Protocol, PullsTakeTurnsByChunk) {
  pull(decode_, {offer(prefill_).second});
  pull(decode_, {offer(prefill_).second}, {}, 2);
  std::vector<protocol::ClaimId> claims;
  for (const ChunkRange& range : gather(prefill_, decode_)) claims.push_back(range.claim);
  EXPECT_EQ(claims, (std::vector<protocol::ClaimId>{1, 2, 1, 2, 1, 1, 1, 1, 1, 1}));
}

TEST_F(Protocol, OffersWaitForEveryDecodeRankEvenThoseThatNeedNothing) {
  std::vector<Host*> from;
  std::vector<protocol::Serial> offers;
  std::vector<std::string> tickets;
  for (const std::int64_t rank : {0, 1}) {
    from.push_back(&add({.tp_rank = rank, .tp_size = 2}));
    const auto [offered, ticket] = offer(*from.back());
    offers.push_back(offered);
    tickets.push_back(ticket);
  }
  for (const std::int64_t rank : {0, 1}) {
    EXPECT_TRUE(running(offers[0]) && running(offers[1]));
    Host& to = add({.tp_rank = rank, .tp_size = 2});
    const auto pulled = pull(to, tickets);
    EXPECT_TRUE(gather(*from[1 - rank], to).empty());
    transfer(*from[rank], to);
    EXPECT_TRUE(outcome(pulled));
  }
  EXPECT_TRUE(outcome(offers[0]) && outcome(offers[1]));
}

TEST_F(Protocol, OnlyTheRanksThatAreNeededMustAnswer) {
  Host& half = add({.tp_rank = 0, .tp_size = 2});
  Host& frozen = add({.tp_rank = 1, .tp_size = 2});
  frozen.frozen = true;
  Host& to = add({.tp_rank = 0, .tp_size = 2});
  const auto pulled = pull(to, {offer(frozen).second, offer(half).second});
  transfer(half, to);
  EXPECT_TRUE(outcome(pulled));

  EXPECT_TRUE(fails(outcome(pull(decode_, {offer(half).second})), invalid_argument, "head 1"));
  EXPECT_TRUE(fails(outcome(pull(to, {offer(half).second})), invalid_argument, "is missing"));
  Host& other = add({.tp_rank = 1, .tp_size = 2, .model = "other"});
  other.frozen = true;
  EXPECT_TRUE(fails(outcome(pull(to, {offer(half).second, offer(other).second})), mismatch,
                    "disagree on the model"));
  const auto unreachable =
      pull(decode_, {offer(half).second, "kv1/gone:1/99/1/1/1/1/request/8/0/0/0/2/1/0/0/"});
  EXPECT_TRUE(fails(outcome(unreachable), peer_lost, "gone:1"));
  EXPECT_TRUE(gather(half, decode_).empty());
}

TEST_F(Protocol, APeerThatBreaksTheProtocolLosesOnlyItsConnection) {
  const protocol::Hello hello{.wanted_incarnation = 1,
                              .peer_timeout_ms = 1000,
                              .transports = {"test"},
                              .cache = decode_.local->description};
  const protocol::UsePlan plan{must(Plan::make(prefill_.local->description, *decode_.local))};
  protocol::Hello no_planes = hello;
  no_planes.cache.layers[0].clear();
  const std::vector<std::vector<protocol::Message>> scripts{
      {protocol::Renew{}},
      {protocol::Challenge{}},
      {hello, hello},
      {no_planes},
      {protocol::Hello{.version = 3, .oldest_version = 2}},
      {hello, protocol::Refuse{}},
      {hello, protocol::UsePlan{}},
      {hello, plan, plan},
      {hello, protocol::UsePlan{{{plan.plan.portions[0], plan.plan.portions[0]}}}},
      {hello, protocol::LinkAddress{}}};
  const auto pulled = pull(decode_, {offer(prefill_).second});
  for (const auto& script : scripts) {
    settle();
    const auto peer = must(prefill_.node.accept(now(), "stranger"));
    for (const auto& message : script) {
      EXPECT_EQ(prefill_.node.peers(), 2U);
      prefill_.node.receive(now(), peer, message);
    }
    EXPECT_EQ(prefill_.node.peers(), 1U);
  }
  transfer(prefill_, decode_);
  EXPECT_TRUE(outcome(pulled));
}

TEST_F(Protocol, ClosingCancelsEverythingOnBothSides) {
  const auto [offered, ticket] = offer(prefill_);
  const auto pulled = pull(decode_, {ticket});
  settle();
  prefill_.node.close();
  EXPECT_TRUE(fails(outcome(offered), cancelled, "closed"));
  EXPECT_TRUE(fails(outcome(pulled), cancelled, "closed"));
  EXPECT_EQ(prefill_.node.next_deadline(), protocol::Time::max());
  EXPECT_TRUE(fails(prefill_.node.offer(now(), 99, {}), invalid_argument, "closed"));
  EXPECT_TRUE(fails(prefill_.node.accept(now(), "late"), peer_lost, "closed"));
}

TEST_F(Protocol, RequestsInFlightAreLimited) {
  for (std::size_t i = 0; i < protocol::kMaxRequests; ++i) offer(prefill_);
  EXPECT_TRUE(fails(prefill_.node.offer(now(), 1 << 20, {}), exhausted, "65536"));
  pass(kLease);
  EXPECT_TRUE(running(offer(prefill_).first));
}

}  // namespace
}  // namespace kvlane::test
