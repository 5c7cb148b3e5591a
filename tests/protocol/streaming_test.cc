// Offers that come before their KV, and pulls that come before their offer.
#include "tests/protocol/network.h"

namespace kvlane::test {
namespace {

class Streaming : public testing::Test {
 protected:
  void mark(protocol::Serial offer, std::optional<std::int64_t> layer,
            std::optional<std::int64_t> tokens) {
    must(prefill_.node.mark_ready(net_.now(), offer, layer, tokens));
  }

  std::int64_t transfer() {
    std::int64_t bytes = 0;
    for (const auto& range : net_.gather(prefill_, decode_, 101)) {
      EXPECT_TRUE(net_.insert(prefill_, decode_, range));
      bytes += range.bytes;
    }
    net_.settle();
    return bytes;
  }

  Network net_;
  Network::Host& prefill_ = net_.add();
  Network::Host& decode_ = net_.add();
};

constexpr std::int64_t kTileBytes = 256;  // Of a layer: four tokens of K and V.

TEST_F(Streaming, OnlyWholeTilesThatAreReadyAreSent) {
  const auto [offer, ticket] = net_.offer(prefill_, {.ready = false});
  const auto pull = net_.pull(decode_, {ticket});
  EXPECT_EQ(transfer(), 0);
  mark(offer, 1, 7);
  EXPECT_EQ(transfer(), kTileBytes);
  mark(offer, 1, 2);
  EXPECT_EQ(transfer(), 0);
  mark(offer, 1, {});
  mark(offer, {}, 4);
  EXPECT_EQ(transfer(), 2 * kTileBytes);
  EXPECT_EQ(net_.arrived[pull], Blocks{1});
  mark(offer, {}, {});
  EXPECT_EQ(transfer(), kTileBytes);
  EXPECT_EQ(net_.arrived[pull], (Blocks{1, 0}));
  EXPECT_TRUE(net_.outcome(pull) && net_.outcome(offer));
}

TEST_F(Streaming, APullOfFewerTokensDoesNotWaitForTheRest) {
  const auto [offer, ticket] = net_.offer(prefill_, {.ready = false});
  const auto pull = net_.pull(decode_, {ticket}, {.skip_tokens = 1}, 6);
  mark(offer, {}, 6);
  EXPECT_EQ(transfer(), 2 * (5 * kTileBytes / 4));
  EXPECT_TRUE(net_.outcome(pull));
}

TEST_F(Streaming, OnlyNewsRenewsTheLease) {
  const auto [offer, ticket] = net_.offer(prefill_, {.ready = false});
  for (const std::int64_t tokens : {1, 2, 3, 3}) {
    net_.pass(Network::kLease * 2 / 3);
    ASSERT_TRUE(net_.running(offer));
    mark(offer, 0, tokens);
  }
  net_.pass(Network::kLease * 2 / 3);
  EXPECT_TRUE(fails(net_.outcome(offer), ErrorKind::expired));
}

TEST_F(Streaming, AChunkThatSplitsAnElementFailsItsPull) {
  const auto pull = net_.pull(decode_, {net_.offer(prefill_).second});
  protocol::ChunkRange range = net_.gather(prefill_, decode_).front();
  --range.bytes;
  EXPECT_FALSE(net_.insert(prefill_, decode_, range));
  EXPECT_TRUE(fails(net_.outcome(pull), ErrorKind::corrupt, "doesn't fit"));
}

TEST_F(Streaming, APullByIdWaitsForItsOfferAndThenRenewsIt) {
  const auto pull = net_.pull_by_id(decode_, {prefill_.address});
  net_.pass(5 * Network::kLease);
  const auto offer = net_.offer(prefill_, {.ready = false, .by_id = true}).first;
  net_.pass(5 * Network::kLease);
  mark(offer, {}, {});
  EXPECT_EQ(transfer(), 4 * kTileBytes);
  EXPECT_TRUE(net_.outcome(pull) && net_.outcome(offer));
}

TEST_F(Streaming, ReleasesThatComeBeforeTheOfferCount) {
  for (int sample = 0; sample < 3; ++sample)
    EXPECT_TRUE(net_.outcome(net_.pull_by_id(decode_, {prefill_.address}, 0)));
  decode_.node.cancel(net_.pull_by_id(decode_, {prefill_.address}));
  net_.settle();
  decode_.node.close();
  net_.settle();
  const auto offer = net_.offer(prefill_, {.readers = 4, .by_id = true}).first;
  EXPECT_TRUE(fails(net_.outcome(offer), ErrorKind::cancelled));
  EXPECT_EQ(prefill_.node.requests(), 0U);
}

TEST_F(Streaming, WhatComesTooEarlyExpires) {
  net_.pull_by_id(decode_, {prefill_.address}, 0);
  net_.pass(std::chrono::seconds(30) + Network::kLease);
  const auto offer = net_.offer(prefill_, {.by_id = true}).first;
  EXPECT_TRUE(net_.running(offer));
  prefill_.node.cancel(offer);

  net_.pull_by_id(decode_, {prefill_.address});
  net_.settle();
  net_.kill(decode_);
  net_.pass(Network::kLease / 2);
  EXPECT_EQ(prefill_.node.next_deadline(), protocol::Time::max());
}

TEST_F(Streaming, WhatComesEarlyIsCapped) {
  // With a peer that isn't told how many messages have come.
  Network::Host& decode = net_.add({}, "", {.heals = false});
  net_.pull_by_id(decode, {prefill_.address});
  const protocol::PeerId peer = net_.link(prefill_, decode).first.peer;
  for (protocol::ClaimId claim = 2; claim <= protocol::kMaxEarlyClaims + 1; ++claim) {
    prefill_.node.receive(net_.now(), peer, protocol::ClaimById{claim, "other", 1});
  }
  const auto actions = prefill_.node.take_actions();
  ASSERT_EQ(actions.size(), 1U);
  EXPECT_EQ(std::get<protocol::Refuse>(std::get<protocol::Send>(actions[0]).message).error.kind,
            ErrorKind::exhausted);
  // A release gives way to a pull that still waits.
  prefill_.node.receive(net_.now(), peer, protocol::Release{2});
  prefill_.node.receive(net_.now(), peer, protocol::ClaimById{1 << 20, "other", 1});
  EXPECT_TRUE(prefill_.node.take_actions().empty());
  prefill_.node.tick(net_.now() + 2 * Network::kLease);
  EXPECT_EQ(prefill_.node.take_actions().size(), protocol::kMaxEarlyClaims - 1);
}

TEST_F(Streaming, ByIdARankThatNobodyNeedsIsReleasedBeforeItOffers) {
  Network::Host& second = net_.add({.tp_rank = 1, .tp_size = 2});
  Network::Host& first = net_.add({.tp_rank = 0, .tp_size = 2});
  Network::Host& reader = net_.add({.tp_rank = 0, .tp_size = 2});
  Network::Host& other = net_.add({.tp_rank = 1, .tp_size = 2});
  const auto pull = net_.pull_by_id(reader, {first.address, second.address});
  net_.pull_by_id(other, {first.address, second.address}, 0);
  const auto needed = net_.offer(first, {.by_id = true}).first;
  net_.transfer(first, reader);
  EXPECT_TRUE(net_.outcome(pull) && net_.outcome(needed));
  net_.pass(5 * Network::kLease);
  EXPECT_TRUE(net_.outcome(net_.offer(second, {.by_id = true}).first));
}

}  // namespace
}  // namespace kvlane::test
