// Lost connections, links and cards, with no I/O and no clock. A pull is 8 chunks of 128 bytes.
#include "tests/protocol/network.h"

namespace kvlane::test {
namespace {

using namespace std::chrono_literals;
using enum ErrorKind;
using protocol::ChunkRange;
using What = protocol::Resumed::What;

constexpr protocol::Duration kLongLease = 30s;

class Healing : public testing::Test, protected Network {
 protected:
  // A pull of which half has arrived, and a hold.
  void begin() {
    std::tie(offered_, ticket_) = offer(prefill_);
    pulled_ = pull(decode_, {ticket_}, {.timeout_seconds = 600});
    for (const ChunkRange& range : gather(prefill_, decode_, 128, 0, 4))
      insert(prefill_, decode_, range);
    std::tie(held_, ticket_) = offer(prefill_);
    holding_ = hold(decode_, {ticket_});
  }

  void expect_all_complete(std::int64_t link = 0) {
    EXPECT_TRUE(running(holding_));
    const auto second = pull(decode_, {ticket_});
    transfer(prefill_, decode_, link);
    for (const auto request : {pulled_, offered_, holding_, second, held_})
      EXPECT_TRUE(succeeded(request));
  }

  testing::AssertionResult succeeded(protocol::Serial request) {
    const Result<> ended = outcome(request);
    return testing::AssertionResult(ended.has_value()) << (ended ? "" : ended.error().message);
  }

  Host& prefill_ = add({}, "", {.lease = kLongLease, .cards = 2});
  Host& decode_ = add({}, "", {.cards = 2});
  protocol::Serial offered_ = 0, pulled_ = 0, held_ = 0, holding_ = 0;
  std::string ticket_;
};

TEST_F(Healing, AResetCostsNoRequestAndNoMessage) {
  begin();
  cut(prefill_);  // With the hold's claim.
  transfer(prefill_, decode_);
  pass(50s);
  expect_all_complete();
  EXPECT_EQ(decode_.resumed, (std::map<What, int>{{What::connection, 1}}));
  EXPECT_EQ(prefill_.resumed, decode_.resumed);
}

TEST_F(Healing, AReleaseThatAResetSwallowsCountsOnce) {
  const auto [offered, ticket] = offer(prefill_, {.readers = 2});
  const auto first = pull(decode_, {ticket});
  transfer(prefill_, decode_);
  cut(prefill_);
  EXPECT_TRUE(succeeded(first));
  cut(prefill_);
  EXPECT_TRUE(running(offered));
  pull(decode_, {ticket}, {.skip_tokens = 8});
  cut(prefill_);
  EXPECT_TRUE(succeeded(offered));
}

TEST_F(Healing, AnyLossThatIsShorterThanTheLeasePassesWheneverItBegins) {
  for (const protocol::Duration before : {0ms, 2499ms, 9999ms}) {
    for (bool* fault : {&prefill_.frozen, &decode_.frozen, &prefill_.unreachable}) {
      begin();
      pass(before);
      transfer(prefill_, decode_);
      *fault = true;
      if (prefill_.unreachable) cut(prefill_);
      pass(kLongLease - 600ms);
      *fault = false;
      pass(600ms);
      expect_all_complete();
    }
  }
}

TEST_F(Healing, APeerThatIsAwayForTheLeaseIsGivenUp) {
  begin();
  settle();
  prefill_.unreachable = true;
  cut(prefill_);
  pass(kLongLease - 1ms);
  EXPECT_TRUE(running(pulled_) && running(holding_) && running(offered_));
  pass(1ms);
  for (const auto request : {pulled_, holding_, offered_})
    EXPECT_TRUE(
        fails(outcome(request), peer_lost, "didn't come back within the lease of 30000 ms"));
  EXPECT_EQ(prefill_.node.peers() + decode_.node.peers(), 0U);
}

TEST_F(Healing, ADeadPrefillIsNoticedAtOnce) {
  begin();
  kill(prefill_);
  for (const auto request : {pulled_, holding_})
    EXPECT_TRUE(fails(outcome(request), peer_lost, "nothing listens there"));
}

TEST_F(Healing, ARestartedPrefillIsNoticedAtOnce) {
  begin();
  kill(prefill_);
  add({}, prefill_.address);
  EXPECT_TRUE(fails(outcome(pulled_), peer_lost, "restarted"));
  EXPECT_TRUE(fails(outcome(holding_), expired, "is gone"));
}

TEST_F(Healing, ADeadOrRestartedDecodeIsNoticedWithinATenthOfASecond) {
  for (const bool restarts : {false, true}) {
    Host& decode = add();
    const auto [offered, ticket] = offer(prefill_);
    pull(decode, {ticket});
    settle();
    kill(decode);
    if (restarts) add({}, decode.address);
    pass(100ms);
    EXPECT_TRUE(fails(outcome(offered), peer_lost, restarts ? "restarted" : "nothing listens"));
    EXPECT_EQ(prefill_.node.peers(), 0U);
  }
}

TEST_F(Healing, ARequestThatBeginsAsPrefillGivesUpStartsOver) {
  pull(decode_, {offer(prefill_).second}, {.skip_tokens = 8});
  settle();
  decode_.frozen = true;
  pass(2 * kLongLease);
  ASSERT_EQ(prefill_.node.peers(), 0U);
  const auto [offered, ticket] = offer(prefill_);
  const auto pulled = pull(decode_, {ticket});
  const auto holding = hold(decode_, {offer(prefill_).second});
  decode_.frozen = false;
  transfer(prefill_, decode_);
  EXPECT_TRUE(succeeded(pulled) && succeeded(offered) && running(holding));
}

TEST_F(Healing, WithTheFirstReleaseAResetFailsPullsButNotHolds) {
  Host& old = add({}, "", {.heals = false});
  const auto [offered, ticket] = offer(old);
  const auto [held, held_ticket] = offer(old);
  const auto pulled = pull(decode_, {ticket});
  const auto holding = hold(decode_, {held_ticket});
  insert(old, decode_, gather(old, decode_).front());
  cut(old);
  for (const auto request : {offered, pulled}) EXPECT_TRUE(fails(outcome(request), peer_lost));
  pass(5 * kLease);
  pull(decode_, {held_ticket});
  transfer(old, decode_);
  EXPECT_TRUE(succeeded(holding) && succeeded(held));
}

TEST_F(Healing, OnlyWhatALostLinkOwedIsSentAgain) {
  for (const bool prefill_notices : {false, true}) {
    const auto [offered, ticket] = offer(prefill_);
    const auto pulled = pull(decode_, {ticket});
    const auto lost = gather(prefill_, decode_, 128, 1, 4);
    const auto under_way = gather(prefill_, decode_, 128, 0);
    ASSERT_TRUE(insert(prefill_, decode_, lost[2], true, 1));
    const auto [near, far] = link(prefill_, decode_, 1);
    (prefill_notices ? prefill_ : decode_)
        .node.link_failed(now(), prefill_notices ? near : far, {peer_lost, "reset"});
    settle();
    EXPECT_FALSE(decode_.node.take_permit(now(), far, lost[0]));
    EXPECT_FALSE(prefill_.node.take_permit(now(), near, 128));

    std::vector<std::int64_t> offsets;
    for (const ChunkRange& range : gather(prefill_, decode_, 64, 0)) {
      offsets.push_back(range.offset);
      EXPECT_TRUE(insert(prefill_, decode_, range));
    }
    EXPECT_EQ(offsets, (std::vector<std::int64_t>{0, 64, 128, 192, 384, 448}));
    for (const ChunkRange& range : under_way) EXPECT_TRUE(insert(prefill_, decode_, range));
    EXPECT_TRUE(succeeded(pulled) && succeeded(offered));
  }
  EXPECT_EQ(decode_.resumed, (std::map<What, int>{{What::link, 2}, {What::pull, 2}}));
}

TEST_F(Healing, ALostLinkKeepsItsSlotsOnTheGpuUntilDecodeHasCopiedThem) {
  Host& prefill = add({}, "", {.gpu = true});
  Host& decode = add({}, "", {.gpu = true});
  const auto pulled = pull(decode, {offer(prefill).second});
  const auto [near, far] = link(prefill, decode);
  const auto copying = decode.node.take_permit(now(), far, gather(prefill, decode).front());
  ASSERT_TRUE(copying);
  prefill.node.link_failed(now(), near, {peer_lost, "reset"});
  pass(kLease / 2);
  EXPECT_EQ(prefill.closed_links, 0);
  decode.node.give_back(now(), *copying, {}, "test");
  transfer(prefill, decode);
  EXPECT_EQ(prefill.closed_links, 1);
  EXPECT_TRUE(succeeded(pulled));

  prefill.node.link_failed(now(), link(prefill, decode).first, {peer_lost, "reset"});
  kill(decode);
  pass(100ms);
  EXPECT_EQ(prefill.closed_links, 2);
}

TEST_F(Healing, ACardThatDoesNotFitCostsNoRequestOnceALinkHasWorked) {
  begin();
  for (const ErrorKind kind : {mismatch, unsupported})
    decode_.node.link_failed(now(), link(prefill_, decode_, 1).second, {kind, "another network"});
  expect_all_complete();
}

TEST_F(Healing, ACardThatIsDownIsLeftAloneAndOneThatReturnsIsUsed) {
  begin();
  decode_.node.card_changed(now(), 0, Error{io, "down"});
  expect_all_complete(/*link=*/1);
  pass(10 * kLongLease);
  EXPECT_EQ(link(prefill_, decode_).first.epoch, 0);
  decode_.node.card_changed(now(), 0, {});
  begin();
  expect_all_complete(/*link=*/0);
}

TEST_F(Healing, WithoutAnyLinkForTheLeaseRequestsFailByTheLinksError) {
  begin();
  prefill_.links_open = false;
  for (const std::int64_t card : {0, 1}) prefill_.node.card_changed(now(), card, Error{io, "down"});
  pass(kLongLease - 1ms);
  EXPECT_TRUE(running(pulled_));
  pass(1s);
  EXPECT_TRUE(fails(outcome(pulled_), peer_lost, "for the lease of 30000 ms: it won't open"));
}

TEST_F(Healing, LinksThatHaveNeverWorkedGetOnlyTwoSeconds) {
  prefill_.links_open = false;
  const auto pulled = pull(decode_, {offer(prefill_).second});
  pass(1999ms);
  EXPECT_TRUE(running(pulled));
  pass(1s);
  EXPECT_TRUE(fails(outcome(pulled), io, "it won't open"));
}

TEST_F(Healing, ALinkThatDeliversNothingIsReplacedButASlowOrIdleOneIsNot) {
  const auto slow = pull(decode_, {offer(prefill_).second}, {.timeout_seconds = 600});
  for (const ChunkRange& range : gather(prefill_, decode_)) {
    pass(kPeerTimeout * 9 / 10);
    insert(prefill_, decode_, range);
  }
  EXPECT_TRUE(succeeded(slow));
  pass(10 * kPeerTimeout);
  EXPECT_TRUE(decode_.resumed.empty());

  for (const bool sent : {true, false}) {
    const auto stuck = pull(decode_, {offer(prefill_).second}, {.timeout_seconds = 600});
    const std::int64_t epoch = link(prefill_, decode_).first.epoch;
    if (sent) gather(prefill_, decode_);
    pass(kPeerTimeout * 3 / 2);
    EXPECT_EQ(link(prefill_, decode_).first.epoch, epoch + 1);
    transfer(prefill_, decode_);
    EXPECT_TRUE(succeeded(stuck));
  }
  const auto hopeless = pull(decode_, {offer(prefill_).second}, {.timeout_seconds = 600});
  pass(kLongLease + 2 * kPeerTimeout);
  EXPECT_TRUE(fails(outcome(hopeless), peer_lost, "the data link delivered nothing"));
}

TEST_F(Healing, ABusyLinkDoesNotHideAMuteOne) {
  const auto pulled = pull(decode_, {offer(prefill_).second}, {.timeout_seconds = 600});
  gather(prefill_, decode_, 128, 1, 1);
  for (const ChunkRange& range : gather(prefill_, decode_)) {
    pass(kPeerTimeout / 4);
    insert(prefill_, decode_, range);
  }
  EXPECT_EQ(link(prefill_, decode_, 1).first.epoch, 1);
  transfer(prefill_, decode_, 1);
  EXPECT_TRUE(succeeded(pulled));
}

TEST_F(Healing, ANewLinkMayNotTellOfAnotherCache) {
  begin();
  const protocol::LinkId id = link(prefill_, decode_).second;
  decode_.node.link_failed(now(), id, {peer_lost, "reset"});
  decode_.node.receive(now(), id.peer, protocol::LinkAddress{"link", {{}}, 0, 1});
  EXPECT_TRUE(fails(outcome(pulled_), corrupt, "its cache has moved"));
}

TEST_F(Healing, IdleLinksThatAreLostALeaseApartCostNoHold) {
  Host& prefill = add();
  pull(decode_, {offer(prefill).second});
  transfer(prefill, decode_);
  const auto holding = hold(decode_, {offer(prefill).second});
  for (int times = 0; times < 3; ++times) {
    decode_.node.link_failed(now(), link(prefill, decode_).second, {peer_lost, "reset"});
    pass(kLease + 100ms);
  }
  EXPECT_TRUE(running(holding));
}

TEST_F(Healing, AWrongCountOfMessagesEndsTheSession) {
  begin();
  prefill_.node.receive(now(), link(prefill_, decode_).first.peer,
                        protocol::Heartbeat{.received = 1000});
  EXPECT_TRUE(fails(outcome(pulled_), corrupt, "it has counted 1000 messages"));
}

}  // namespace
}  // namespace kvlane::test
