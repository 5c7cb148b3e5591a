// What frees something is never refused for room.
#include "tests/protocol/network.h"

namespace kvlane::test {
namespace {

using enum ErrorKind;

class Room : public testing::Test, protected Network {
 protected:
  // With offers, which need no peer.
  void fill(Host& host) {
    while (host.node.requests() < protocol::kMaxRequests) offer(host);
  }

  Result<> try_start(Result<protocol::PullSpec> spec) {
    return decode_.node.pull(now(), 1 << 20, must(std::move(spec)));
  }

  Host& prefill_ = add();
  Host& decode_ = add();
};

TEST_F(Room, AFullAgentStillReleasesAndPullsWhatItHolds) {
  const auto [first, released] = offer(prefill_);
  const auto [second, wanted] = offer(prefill_);
  const auto [third, unheld] = offer(prefill_);
  const auto by_id = offer(prefill_, {.by_id = true}).first;
  const std::array holds{hold(decode_, {released}), hold(decode_, {wanted})};
  fill(decode_);
  EXPECT_TRUE(fails(try_start(protocol::make_hold(std::array{wanted}, {})), exhausted));
  EXPECT_TRUE(
      fails(try_start(protocol::make_pull(*decode_.local, std::array{unheld}, Blocks{2, 3}, 8, {})),
            exhausted));

  const auto pulled = pull(decode_, {wanted});
  pull(decode_, {unheld}, {}, 0);
  EXPECT_EQ(decode_.node.requests(), protocol::kMaxRequests);
  pull(decode_, {released}, {}, 0);
  transfer(prefill_, decode_);
  fill(decode_);
  pull_by_id(decode_, {prefill_.address}, 0);
  for (const auto request : {first, second, third, by_id, holds[0], holds[1], pulled})
    EXPECT_TRUE(outcome(request)) << request;
}

TEST_F(Room, AReleaseDialsBeyondTheLimitOfPeers) {
  for (std::size_t i = 0; i < protocol::kMaxPeers; ++i) must(decode_.node.accept(now(), "caller"));
  const auto [offered, ticket] = offer(prefill_);
  EXPECT_TRUE(fails(outcome(hold(decode_, {ticket})), exhausted, "4096 peers"));
  pull(decode_, {ticket}, {}, 0);
  EXPECT_TRUE(outcome(offered));
}

}  // namespace
}  // namespace kvlane::test
