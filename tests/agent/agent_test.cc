// Whole agents over the real control channel and transport, within one process.
#include "kvlane/agent.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <thread>

#include <gmock/gmock.h>

#include "agent/channel/store_chooser.h"
#include "tests/agent/rank.h"

namespace kvlane::test {
namespace {

using namespace std::chrono_literals;
using enum ErrorKind;

// 8 KiB a token, so 64 tokens fill a chunk.
CacheShape wide(std::int64_t blocks) {
  return {.blocks = blocks, .block_size = 16, .kv_heads = 8, .head_size = 128};
}

class Agents : public testing::TestWithParam<bool> {
 protected:
  Rank& add(const CacheShape& shape = {}, AgentOptions options = {}) {
    options.shared_memory = GetParam();
    return ranks_.emplace_back(shape, options);
  }

  static Pull pull(Rank& decode, const Offer& offer, const Blocks& blocks, std::int64_t tokens,
                   const PullOptions& options = {}) {
    return must(decode.agent.pull(std::array{offer.ticket()}, blocks, tokens, options));
  }

  std::mt19937_64 random_{1};
  std::deque<Rank> ranks_;
};

// For ThreadSanitizer most of all: the layers are written while earlier ones are being read.
TEST_P(Agents, LayersAreConvertedAsTheyBecomeReady) {
  CacheShape narrow = wide(20);
  narrow.dtype = DType::float8_e4m3fn;
  TestCache target(narrow);
  Cache cache = target.cache();
  must(cache.set_scales({{0.5F, 0.5F}, {0.5F, 0.5F}}));
  Rank& prefill = add(wide(20));
  const std::vector peers{prefill.agent.address()};
  Agent decode = must(Agent::create(cache, {.shared_memory = GetParam(), .peers = peers}));
  const Blocks blocks = random_blocks(20, 20, random_);

  const Pull pulled = must(decode.pull_by_id("request", peers, blocks, 320));
  const Offer offer =
      must(prefill.agent.offer("request", blocks, 320, {.ready = false, .by_id = true}));
  must(cache.set_scales({}));
  for (std::int64_t end = 80; end <= 320; end += 80) {
    EXPECT_TRUE(fails(pulled.wait_layer(1, 0), still_running));
    prefill.cache.write(blocks, {end - 80, end}, 1);
    must(offer.mark_ready({.num_tokens = end}));
  }
  must(pulled.wait_layer(0, kPatience));
  must(pulled.wait(kPatience));

  TestCache expected(narrow);
  expected.write(blocks, {0, 320}, 1, [](std::uint64_t value, auto...) {
    std::uint64_t converted = 0;
    convert(&value, DType::bfloat16, &converted, DType::float8_e4m3fn, 1, {1, 0.5F});
    return converted;
  });
  EXPECT_TRUE(target.equals(expected));
}

TEST_P(Agents, HandOffWritesTheRequestedTokensAndNothingElse) {
  Rank& prefill = add(wide(100));
  Rank& decode = add(wide(100));
  const Blocks src = random_blocks(80, 100, random_);
  const Blocks dst = random_blocks(80, 100, random_);
  prefill.cache.write(src, {0, 1280}, 1);

  const Offer offer = must(prefill.agent.offer("request", src, 1280));
  const Pull pulled = pull(decode, offer, dst, 1270, {.skip_tokens = 21});
  must(pulled.wait(kPatience));
  must(offer.wait(kPatience));
  EXPECT_TRUE(decode.cache.holds_only(dst, {21, 1270}, 1));
  EXPECT_EQ(pulled.bytes(), (1270 - 21) * 8192);
  EXPECT_THAT(pulled.transport(), testing::EndsWith(GetParam() ? " shared memory" : " tcp/lo"));
  EXPECT_EQ(pulled.request_id(), "request");
  EXPECT_EQ(prefill.agent.poll(), std::vector<Handle>{offer});
  EXPECT_EQ(decode.agent.poll(), std::vector<Handle>{pulled});
  EXPECT_TRUE(decode.agent.poll().empty());
  EXPECT_EQ(Handle(offer).as<Offer>().value().ticket(), offer.ticket());
  EXPECT_EQ(Handle(offer).as<Pull>().error().kind, ErrorKind::invalid_argument);
}

TEST_P(Agents, ManyRequestsEachLargerThanTheStaging) {
  const AgentOptions small{.staging_bytes = 8 << 20};
  Rank& prefill = add(wide(70), small);
  Rank& decode = add(wide(8L * 70), small);
  const Blocks src = random_blocks(70, 70, random_);
  const Blocks all = random_blocks(8L * 70, 8L * 70, random_);
  prefill.cache.write(src, {0, 1120}, 1);
  TestCache expected(decode.cache.shape());
  std::vector<Pull> pulls;
  for (auto first = all.begin(); first != all.end(); first += 70) {
    const Blocks dst(first, first + 70);
    // The offer's handle is dropped, and its work goes on.
    pulls.push_back(pull(decode, must(prefill.agent.offer("same id", src, 1120)), dst, 1120));
    expected.write(dst, {0, 1120}, 1);
  }
  for (const Pull& pulled : pulls) must(pulled.wait(kPatience));
  EXPECT_TRUE(decode.cache.equals(expected));
  EXPECT_LE(prefill.agent.stats().staging_bytes, 8 << 20);
  EXPECT_LE(decode.agent.stats().staging_bytes, 8 << 20);
}

TEST_P(Agents, EveryAgentServesAndPullsFromEveryOtherAtOnce) {
  constexpr std::int64_t kAgents = 5;
  const auto blocks_of = [](std::int64_t i) {
    return Blocks{5 * i, 5 * i + 3, 5 * i + 1, 5 * i + 4, 5 * i + 2};
  };
  std::vector<Offer> offers;
  TestCache expected(wide(5 * kAgents));
  for (std::int64_t i = 0; i < kAgents; ++i) {
    Rank& rank = add(wide(5 * kAgents));
    rank.cache.write(blocks_of(i), {0, 80}, i);
    expected.write(blocks_of(i), {0, 80}, i);
    offers.push_back(must(rank.agent.offer("r", blocks_of(i), 80, {.readers = kAgents - 1})));
  }
  {
    std::vector<std::jthread> callers;
    for (std::int64_t i = 0; i < kAgents * kAgents; ++i) {
      const std::int64_t from = i / kAgents;
      if (from == i % kAgents) continue;
      callers.emplace_back([&, i, from] {
        EXPECT_TRUE(pull(ranks_[i % kAgents], offers[from], blocks_of(from), 80).wait(kPatience));
      });
    }
  }
  for (const Offer& offer : offers) must(offer.wait(kPatience));
  for (const Rank& rank : ranks_) {
    EXPECT_TRUE(rank.cache.equals(expected));
    EXPECT_EQ(rank.agent.stats().peers, 2 * (kAgents - 1));
    EXPECT_EQ(rank.agent.stats().requests, 0);
  }
}

TEST_P(Agents, AnAgentCanPullFromItself) {
  Rank& both = add();
  both.cache.write(Blocks{0, 1}, {0, 8}, 1);
  TestCache expected = both.cache;
  expected.write(Blocks{5, 3}, {0, 8}, 1);
  must(pull(both, must(both.agent.offer("r", Blocks{0, 1}, 8)), {5, 3}, 8).wait(kPatience));
  EXPECT_TRUE(both.cache.equals(expected));
}

TEST_P(Agents, RanksOfOneShapeFeedRanksOfAnother) {
  const Blocks blocks{7, 0, 3, 6, 1};
  std::vector<Offer> offers;
  std::vector<std::string> tickets;
  for (const std::int64_t rank : {0, 1}) {
    Rank& prefill = add({.kv_heads = 6, .tp_rank = rank, .tp_size = 2});
    prefill.cache.write(blocks, {0, 19}, 1);
    tickets.push_back(offers.emplace_back(must(prefill.agent.offer("r", blocks, 19))).ticket());
  }
  for (const std::int64_t rank : {0, 1, 2}) {
    EXPECT_FALSE(offers[0].done() || offers[1].done());
    Rank& decode =
        add({.block_size = 6, .kv_heads = 6, .order = "blhtpd", .tp_rank = rank, .tp_size = 3});
    must(must(decode.agent.pull(tickets, blocks, 19)).wait(kPatience));
    EXPECT_TRUE(decode.cache.holds_only(blocks, {0, 19}, 1));
  }
  for (const Offer& offer : offers) must(offer.wait(kPatience));
}

TEST_P(Agents, NothingIsWrittenOrReadAfterACancel) {
  Rank& prefill = add(wide(64));
  Rank& decode = add(wide(64));
  const Blocks blocks = random_blocks(64, 64, random_);
  TestCache prompt(wide(64));
  prompt.write(blocks, {0, 1024}, 1);
  const TestCache poison(wide(64));
  for (int round = 0; round < 40; ++round) {
    prefill.cache = prompt;  // Into the same memory.
    const Offer offer = must(prefill.agent.offer("r", blocks, 1024));
    const Pull pulled = pull(decode, offer, blocks, 1024);
    std::this_thread::sleep_for(std::chrono::microseconds(between(0, 3000, random_)));
    if (round % 2 == 0) {
      pulled.cancel();
      decode.cache.poison();
      std::ignore = offer.wait(kPatience);
      std::this_thread::sleep_for(5ms);
      ASSERT_TRUE(decode.cache.equals(poison)) << round;
    } else {
      offer.cancel();
      prefill.cache.poison();
      const Result<> outcome = pulled.wait(kPatience);
      ASSERT_TRUE(outcome ? decode.cache.equals(prompt) : fails(outcome, cancelled)) << round;
    }
    ASSERT_TRUE(offer.done());
  }
}

TEST_P(Agents, AHeldOfferOutlivesItsLeaseAndAnAbandonedOneDoesNot) {
  Rank& prefill = add({}, {.lease_seconds = 1});
  Rank& decode = add();
  const Offer held = must(prefill.agent.offer("held", Blocks{0}, 4));
  const Hold hold = must(decode.agent.hold(std::array{held.ticket()}));
  for (int i = 0; i < 2; ++i) {
    const Offer abandoned = must(prefill.agent.offer("abandoned", Blocks{1}, 4));
    EXPECT_TRUE(fails(abandoned.wait(kPatience), expired));
    EXPECT_TRUE(fails(pull(decode, abandoned, {0}, 4).wait(kPatience), expired));
  }
  EXPECT_TRUE(fails(hold.wait(0), still_running));
  must(pull(decode, held, {0}, 4).wait(kPatience));
  must(hold.wait(0));
}

TEST_P(Agents, ReleasesArriveEvenIfDecodeClosesAtOnce) {
  Rank& prefill = add();
  for (const std::int64_t skip_tokens : {0, 4, 0, 4}) {
    const Offer offer = must(prefill.agent.offer("r", Blocks{0}, 4));
    Rank& decode = add();
    const Pull pulled = pull(decode, offer, {0}, 4, {.skip_tokens = skip_tokens});
    must(pulled.wait(kPatience));
    ranks_.pop_back();
    must(offer.wait(kPatience));
    pulled.cancel();  // Its agent is gone.
    EXPECT_TRUE(pulled.wait());
  }
}

INSTANTIATE_TEST_SUITE_P(Paths, Agents, testing::Bool(),
                         [](const auto& path) { return path.param ? "shared_memory" : "tcp"; });

TEST(AgentOptionsTest, BadOnesAreRefusedByName) {
  TestCache cache({});
  const auto create = [&](const AgentOptions& options) {
    return Agent::create(cache.cache(), options);
  };
  EXPECT_TRUE(fails(create({.listen = "7100"}), invalid_argument, "listen: \"7100\" is not"));
  EXPECT_TRUE(fails(create({.advertise = "a b"}), invalid_argument, "advertise: "));
  EXPECT_TRUE(fails(create({.advertise = "0.0.0.0"}), invalid_argument, "can't dial"));
  EXPECT_TRUE(fails(create({.transport = "tcp"}), invalid_argument, "transport is \"tcp\""));
  EXPECT_TRUE(fails(create({.path = "fast"}), invalid_argument, "path is \"fast\""));
  EXPECT_TRUE(fails(create({.provider = "none"}), unsupported, "libfabric"));
  EXPECT_TRUE(fails(create({.transport = "ucx", .provider = "tcp"}), invalid_argument, "provider"));
  EXPECT_TRUE(fails(create({.devices = {"lo,"}}), invalid_argument, "empty"));
  for (const char* ports : {"7200", "9-8", "0-9", "1-65536", "a-b", "-"})
    EXPECT_TRUE(fails(create({.data_ports = ports}), invalid_argument, "range of ports")) << ports;
  EXPECT_TRUE(fails(create({.lease_seconds = 0}), invalid_argument, "lease_seconds is 0"));
  EXPECT_TRUE(fails(create({.peer_timeout_seconds = 1e9}), invalid_argument, "peer_timeout"));
  EXPECT_TRUE(fails(create({.staging_bytes = 1}), invalid_argument, "staging_bytes is 1"));

  const Agent first = must(create({}));
  EXPECT_TRUE(first.address().starts_with("127.0.0.1:"));
  EXPECT_TRUE(fails(create({.listen = first.address()}), io, "in use"));
  EXPECT_EQ(must(create({.advertise = "proxy:99"})).address(), "proxy:99");
}

TEST(AgentOptionsTest, AnAdvertisedNameIsResolved) {
  Rank both({}, {.advertise = "localhost"});
  EXPECT_TRUE(both.agent.address().starts_with("localhost:"));
  const std::array tickets{must(both.agent.offer("r", Blocks{0}, 4)).ticket()};
  EXPECT_TRUE(must(both.agent.pull(tickets, Blocks{1}, 4)).wait(kPatience));
}

TEST(StoreChoosers, FollowWhicheverIsCheaperOnceWarm) {
  StoreChooser chooser;
  int streak = 0;
  const auto cached_of_1024 = [&](double cached_cost) {
    int cached = 0;
    for (int i = 0; i < 4096; ++i) {
      const Stores stores = chooser.next();
      streak = stores == Stores::cached ? streak + 1 : 0;
      // The first lap after non-temporal stores costs more.
      chooser.record(streak == 0 ? 1.0 : cached_cost * (streak <= 4 ? 1.4 : 1.0));
      cached += i >= 3072 && streak != 0 ? 1 : 0;
    }
    return cached;
  };
  EXPECT_EQ(cached_of_1024(2.5), 1);
  EXPECT_EQ(cached_of_1024(0.8), 1016);
  EXPECT_EQ(cached_of_1024(2.5), 1);
}

}  // namespace
}  // namespace kvlane::test
