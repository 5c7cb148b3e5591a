// Faults that users have met with other KV movers, each with its right outcome. Those that need
// processes or a faulty link are in tests/faults.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <numeric>
#include <thread>

#include "agent/agent_core.h"
#include "protocol/requests.h"
#include "tests/agent/rank.h"
#include "tests/faults/faulty_transport.h"

namespace kvlane::test {
namespace {

using namespace std::chrono_literals;
using enum ErrorKind;

Blocks first_blocks(std::int64_t count) {
  Blocks blocks(count);
  std::iota(blocks.begin(), blocks.end(), 0);
  return blocks;
}

TEST(Scenarios, RequestsThatQueueForFiveLeasesAllComplete) {
  Rank prefill({.blocks = 128}, {.lease_seconds = 0.6});
  Rank decode({.blocks = 128});
  prefill.cache.write(first_blocks(128), {0, 512}, 1);
  // First contact needn't fit into a lease.
  std::ignore =
      must(decode.agent.pull(std::array{must(prefill.agent.offer("r", Blocks{0}, 4)).ticket()},
                             Blocks{0}, 4))
          .wait();
  std::vector<Offer> offers;
  for (const std::int64_t block : first_blocks(128)) {
    offers.push_back(must(prefill.agent.offer("r", Blocks{block}, 4)));
    must(decode.agent.hold(std::array{offers.back().ticket()}));
  }
  std::this_thread::sleep_for(3s);
  EXPECT_EQ(prefill.agent.stats().pinned_blocks, 128);
  for (const std::int64_t block : first_blocks(128))
    must(decode.agent.pull(std::array{offers[block].ticket()}, Blocks{block}, 4));
  for (const Offer& offer : offers) must(offer.wait(kPatience));
  EXPECT_TRUE(decode.cache.equals(prefill.cache));
  EXPECT_EQ(prefill.agent.stats().pinned_blocks + decode.agent.stats().requests, 0);
}

TEST(Scenarios, OneBlockIsOfferedAndSixtyFourAreExpected) {
  Rank prefill;
  Rank decode({.blocks = 64});
  const Offer offer = must(prefill.agent.offer("r", Blocks{0}, 4));
  const Pull pull = must(decode.agent.pull(std::array{offer.ticket()}, first_blocks(64), 256));
  EXPECT_TRUE(fails(pull.wait(kPatience), mismatch, "256 tokens, but only 4 were offered"));
  EXPECT_TRUE(decode.cache.untouched());
  EXPECT_EQ(recovery(pull.wait().error().kind), Recovery::recompute);
  EXPECT_NE(
      decode.agent.metrics().find(R"(kvlane_failures_total{kind="pull",reason="mismatch"} 1)"),
      std::string::npos);
}

TEST(Scenarios, AThousandCancelledOffersFailTheirPullsWithinASecond) {
  Rank prefill;
  Rank decode({.blocks = 1001});
  std::vector<std::pair<Offer, Pull>> waiting;
  for (const std::int64_t block : first_blocks(1001)) {
    const Offer offer = must(prefill.agent.offer("r", Blocks{0}, 4, {.ready = block == 1000}));
    waiting.emplace_back(offer,
                         must(decode.agent.pull(std::array{offer.ticket()}, Blocks{block}, 4)));
  }
  must(waiting.back().second.wait(kPatience));  // So all the others have reached prefill.
  waiting.pop_back();
  for (const auto& [offer, pull] : waiting) offer.cancel();
  const auto deadline = std::chrono::steady_clock::now() + 1s;
  for (const auto& [offer, pull] : waiting) {
    const std::chrono::duration<double> left = deadline - std::chrono::steady_clock::now();
    ASSERT_TRUE(fails(pull.wait(left.count()), cancelled));
  }
}

TEST(Scenarios, FourSamplesReleaseAPromptBeforeItIsOffered) {
  Rank prefill;
  const std::vector peers{prefill.agent.address()};
  Rank decode({}, {.peers = peers});
  for (int sample = 0; sample < 4; ++sample)
    must(must(decode.agent.pull_by_id("prompt", peers, {}, 0)).wait(kPatience));
  // By id too, since a ticket's pull would take another connection, and might overtake.
  const Offer behind = must(prefill.agent.offer("other", Blocks{1}, 4, {.by_id = true}));
  must(decode.agent.pull_by_id("other", peers, {}, 0));
  must(behind.wait(kPatience));

  EXPECT_TRUE(
      must(prefill.agent.offer("prompt", Blocks{0}, 4, {.readers = 4, .by_id = true})).wait(0));
  EXPECT_EQ(prefill.agent.stats().pinned_blocks, 0);
}

TEST(Scenarios, AnotherTokenSizeOrPackingIsRefusedByName) {
  const auto pull = [](std::int64_t bytes, const char* packing) {
    TestCache from({.planes = 1, .kv_heads = 1, .head_size = 584, .dtype = DType::uint8});
    TestCache to({.planes = 1, .kv_heads = 1, .head_size = bytes, .dtype = DType::uint8});
    const auto start = [](TestCache& cache, const char* tag) {
      auto layers = cache.layers();
      for (Layer& layer : layers) layer[0].packing = tag;
      return must(Agent::create(must(Cache::create(layers))));
    };
    Agent prefill = start(from, "fp8_ds_mla");
    Agent decode = start(to, packing);
    const std::array tickets{must(prefill.offer("r", Blocks{0}, 4)).ticket()};
    return must(decode.pull(tickets, Blocks{0}, 4)).wait(kPatience);
  };
  EXPECT_TRUE(pull(584, "fp8_ds_mla"));
  EXPECT_TRUE(fails(pull(512, "fp8_ds_mla"), mismatch, "head size is 584 there and 512 here"));
  EXPECT_TRUE(fails(pull(584, "other"), mismatch, R"(packing is "fp8_ds_mla" there and "other")"));
}

TEST(Scenarios, ReplicatedHeadsAreEachWrittenOnce) {
  for (const auto& [decode_size, kv_heads] : {std::pair{16, 8}, {1, 4}}) {
    std::deque<Rank> prefill;
    std::vector<std::string> tickets;
    for (const std::int64_t rank : first_blocks(8)) {
      Rank& added =
          prefill.emplace_back(CacheShape{.kv_heads = kv_heads, .tp_rank = rank, .tp_size = 8});
      added.cache.write(Blocks{5, 2}, {0, 7}, 1);
      tickets.push_back(must(added.agent.offer("r", Blocks{5, 2}, 7)).ticket());
    }
    for (const std::int64_t rank : first_blocks(decode_size)) {
      Rank decode({.kv_heads = kv_heads, .tp_rank = rank, .tp_size = decode_size});
      const Pull pull = must(decode.agent.pull(tickets, Blocks{1, 6}, 7));
      must(pull.wait(kPatience));
      EXPECT_TRUE(decode.cache.holds_only(Blocks{1, 6}, {0, 7}, 1));
      EXPECT_EQ(pull.bytes(), 7 * 2 * 2 * std::max(1, kv_heads / decode_size) * 8 * 2);
    }
  }
}

TEST(Scenarios, FragmentsTakeAsFewTransportOperationsAsOneRun) {
  const auto count_chunks = [](std::int64_t blocks) {
    const CacheShape shape{.layers = 1,
                           .planes = 1,
                           .blocks = blocks,
                           .block_size = 100'000 / blocks,
                           .kv_heads = 1,
                           .head_size = 16};
    std::mt19937_64 random(1);
    Blocks table = first_blocks(blocks);
    std::ranges::shuffle(table, random);
    Rank prefill(shape);
    prefill.cache.write(table, {0, 100'000}, 1);
    TestCache target(shape);
    Fault counter;
    const auto decode = must(make_faulty_agent(*target.local(), {}, counter));
    const std::array tickets{must(prefill.agent.offer("r", table, 100'000)).ticket()};
    std::ranges::shuffle(table, random);
    EXPECT_TRUE(
        must(decode->pull(must(protocol::make_pull(decode->cache(), tickets, table, 100'000, {}))))
            .wait(kPatience));
    decode->close();
    EXPECT_TRUE(target.holds_only(table, {0, 100'000}, 1));
    return counter.chunks();
  };
  EXPECT_EQ(count_chunks(1), 7);
  EXPECT_EQ(count_chunks(100'000), 7);
}

// It can't cost more if it says the same, and touches no page of the pool.
TEST(Scenarios, FirstContactIsTheSameForAPoolAThousandTimesAsLarge) {
  std::set<std::string> said;
  for (const std::int64_t blocks : {1000, 1'000'000}) {
    const std::size_t bytes = blocks * 4096;
    void* pool =
        mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    ASSERT_EQ(mprotect(pool, 8192, PROT_READ | PROT_WRITE), 0);
    const std::vector<Layer> layers{{{{pool, DType::bfloat16, {}, {blocks, 16, 1, 128}}}}};
    const LocalCache cache = must(LocalCache::create(layers, {}));
    said.insert(protocol::encode(protocol::Hello{.cache = cache.description}) +
                protocol::encode(protocol::UsePlan{must(Plan::make(cache.description, cache))}));
    Agent agent = must(Agent::create(must(Cache::create(layers))));
    const std::array tickets{must(agent.offer("r", Blocks{0}, 16)).ticket()};
    EXPECT_TRUE(must(agent.pull(tickets, Blocks{1}, 16)).wait(kPatience));
    agent.close();
    munmap(pool, bytes);
  }
  EXPECT_EQ(said.size(), 1U);
}

TEST(Scenarios, AxesOfEqualLengthAreNotConfusedInAnyLayout) {
  std::deque<TestCache> sources;
  std::string order = "bdhpt";
  do {
    sources
        .emplace_back(
            CacheShape{.blocks = 2, .block_size = 2, .head_size = 2, .order = "l" + order})
        .write(Blocks{1, 0}, {0, 3}, 1);
  } while (std::ranges::next_permutation(order).found);

  for (TestCache& source : sources) {
    const auto from = source.local();
    const auto offered = must(make_tables(*from, Blocks{1, 0}, {0, 3}, Access::read));
    for (const TestCache& like : sources) {
      TestCache target(like.shape());
      const auto to = target.local();
      const auto plan = std::make_shared<const Plan>(must(Plan::make(from->description, *to)));
      const Selection sent(plan, *from, offered, {0, 3});
      std::vector<std::byte> wire(sent.bytes());
      sent.gather(*from, 0, wire, 0, Stores::cached);
      Selection(plan, *to, must(make_tables(*to, Blocks{0, 1}, {0, 3}, Access::write)), {0, 3})
          .scatter(*to, 0, wire, 0);
      ASSERT_TRUE(target.holds_only(Blocks{0, 1}, {0, 3}, 1))
          << source.shape().order << " to " << like.shape().order;
    }
  }
}

}  // namespace
}  // namespace kvlane::test
