// The choice of a channel, the account of its links, and the sizes of its chunks.
#include "protocol/channel.h"

#include <gmock/gmock.h>

#include "protocol/links.h"
#include "protocol/outflow.h"
#include "protocol/pull_request.h"
#include "tests/support/results.h"
#include "tests/support/test_cache.h"

namespace kvlane::test {
namespace {

using protocol::Capacity;
using protocol::choose_channel;
using protocol::DirectWish;
using protocol::Hello;

constexpr std::int64_t kMib = 1 << 20;

Hello hello(const char* host, Capacity capacity, DirectWish direct = {}) {
  return {.transports = {"ucx"}, .locality = host, .direct = direct, .capacity = capacity};
}

Capacity gpu() { return {8 * kMib, 16, 4, 1, true}; }
Capacity cpu() { return {5 * kMib, 32, 2, 3, false}; }

auto sizes(const protocol::ChannelTerms& terms) {
  return std::tuple(terms.links, terms.slot_bytes, terms.window, terms.labelled, terms.device_ring);
}

TEST(Channel, APeerThatStatesNoCapacityGetsOnePlainLink) {
  for (const char* host : {"here", "there"}) {
    const auto plain = std::tuple(1, 512 << 10, 8, false, false);
    EXPECT_EQ(sizes(choose_channel(hello("here", gpu()), hello(host, {}))), plain);
    EXPECT_EQ(sizes(choose_channel(hello(host, {}), hello("here", cpu()))), plain);
  }
}

TEST(Channel, LinksFollowTheCardsAndLanesAndOnlyAGpuMakesChunksLong) {
  EXPECT_EQ(sizes(choose_channel(hello("a", gpu()), hello("b", gpu()))),
            std::tuple(4, 8 * kMib, 16, true, false));
  EXPECT_EQ(sizes(choose_channel(hello("a", gpu()), hello("b", cpu()))),
            std::tuple(6, 5 * kMib, 16, true, false));
  EXPECT_EQ(sizes(choose_channel(hello("a", cpu()), hello("a", cpu()))),
            std::tuple(6, 512 << 10, 32, false, false));
  EXPECT_EQ(sizes(choose_channel(hello("a", gpu()), hello("a", gpu()))),
            std::tuple(1, 8 * kMib, 16, true, true));
  Capacity few_ports = cpu();
  few_ports.most_links = 2;
  EXPECT_EQ(choose_channel(hello("a", cpu()), hello("b", few_ports)).links, 2);
  EXPECT_FALSE(choose_channel(hello("", gpu()), hello("", gpu())).device_ring);
}

TEST(Channel, AGpusCacheIsMappedOnlyIfItWasAllocatedForThatOrBothAllowIt) {
  const auto maps = [](DirectWish gives, DirectWish takes, const char* host = "a",
                       Capacity decode = gpu()) {
    return choose_channel(hello("a", gpu(), gives), hello(host, decode, takes)).map;
  };
  EXPECT_TRUE(maps({.exports = true}, {}));
  EXPECT_TRUE(maps({.reads = true}, {.reads = true}));
  EXPECT_FALSE(maps({}, {.reads = true}));
  EXPECT_FALSE(maps({.reads = true}, {}));
  EXPECT_FALSE(maps({.exports = true}, {.path = protocol::Path::packed}));
  EXPECT_FALSE(maps({.exports = true}, {}, "b"));
  EXPECT_FALSE(maps({.exports = true}, {.maps = true}, "a", cpu()));
}

TEST(Route, NamesEachDeviceOfTheFirstPeerOnce) {
  protocol::Route route;
  route.add({1, 2}, "ucx rc/b direct");
  route.add({2, 0}, "ucx tcp/lo");
  route.add({1, 0}, "ucx rc/a direct");
  route.add({1, 1}, "ucx rc/a direct");
  EXPECT_EQ(route.text(), "ucx rc/a+rc/b direct");
}

TEST(Outflow, LongChunksStartSmall) {
  TestCache cache({.blocks = 1, .block_size = 16, .kv_heads = 8, .head_size = 128});
  const auto local = cache.local();
  const auto plan = std::make_shared<const Plan>(must(Plan::make(local->description, *local)));
  protocol::Outflow outflow(
      std::make_shared<const Selection>(plan, *local, std::make_shared<const Tables>(),
                                        TokenRange{0, 4096}),
      0);
  std::vector<std::int64_t> mibs;
  while (const auto range = outflow.take_chunk({}, 20 * kMib, 0))
    mibs.push_back(range->bytes / kMib);
  EXPECT_THAT(mibs, testing::ElementsAre(1, 4, 16, 11));
}

}  // namespace
}  // namespace kvlane::test
