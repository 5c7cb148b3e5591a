// How many lanes there are, and that nothing slow happens on them.
#include <future>

#include <gmock/gmock.h>

#include "agent/lane_plan.h"
#include "core/thread.h"
#include "protocol/requests.h"
#include "tests/faults/faulty_transport.h"
#include "tests/support/results.h"
#include "tests/support/test_cache.h"

namespace kvlane::test {
namespace {

TEST(LanePlan, FollowsTheCardsAndTheCores) {
  const auto lanes = [](std::size_t cards, double gigabits, bool gpu, int cores) {
    return LanePlan::of(std::vector(cards, transport::Card{"", gigabits}), gpu, cores, {}).lanes;
  };
  EXPECT_EQ(lanes(1, 0, false, 128), 1);
  EXPECT_EQ(lanes(1, 400, false, 128), 4);
  EXPECT_EQ(lanes(1, 400, false, 8), 2);
  EXPECT_EQ(lanes(1, 400, true, 128), 1);
  EXPECT_EQ(lanes(4, 100, true, 128), 4);
  EXPECT_EQ(lanes(2, 10, false, 2), 2);
  EXPECT_EQ(lanes(4, 400, false, 2), 2);
  EXPECT_EQ(LanePlan::of(std::vector(4, transport::Card()), false, 2, 7).lanes, 7);
}

TEST(LanePlan, ALinkGetsALaneOfItsCardAndPeersAreSpreadOverThose) {
  const LanePlan plan{.lanes = 5, .cards = 2};
  std::set<std::size_t> used;
  for (protocol::PeerId peer = 1; peer <= 3; ++peer) {
    for (std::int64_t index = 0; index < 2; ++index) {
      const std::size_t lane = plan.lane_of({peer, index}, 2);
      EXPECT_EQ(plan.card_of(static_cast<std::int64_t>(lane)), index);
      used.insert(lane);
    }
  }
  EXPECT_THAT(used, testing::ElementsAre(0, 1, 2, 3, 4));
  EXPECT_EQ((LanePlan{.lanes = 2, .cards = 4}.lane_of({1, 3}, 4)), 1);
}

int allowed_cores() {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  return CPU_COUNT(&cores);
}

TEST(Threads, KeepToTheNamedCoresOnlyIfTheyMayUseOneAndDoNotPassThatOn) {
  const int all = allowed_cores();
  {
    const KeptToCpus nowhere(std::array{CPU_SETSIZE - 1, 1 << 20});
    EXPECT_EQ(allowed_cores(), all);
  }
  {
    const KeptToCpus here(std::array{sched_getcpu(), CPU_SETSIZE - 1});
    EXPECT_EQ(std::pair(allowed_cores(), available_cores()), std::pair(1, all));
    must(start_thread("helper", [&] { EXPECT_EQ(allowed_cores(), all); })).join();
  }
  EXPECT_EQ(allowed_cores(), all);
}

Blocks all_blocks() {
  std::mt19937_64 random(1);
  return random_blocks(64, 64, random);
}

// It holds more chunks than one link has slots.
struct Side {
  explicit Side(std::int64_t lanes)
      : core(must(make_faulty_agent(*cache.local(), {.lanes = lanes}, fault))) {}
  Side(const Side&) = delete;
  Side& operator=(const Side&) = delete;
  ~Side() { core->close(); }

  Handle pull_from(Side& prefill) {
    const Blocks blocks = all_blocks();
    const Handle offer = must(prefill.core->offer(
        must(protocol::make_offer(prefill.core->cache(), "r", blocks, 1024, {}, {1, 2}))));
    return must(core->pull(must(protocol::make_pull(
        core->cache(), std::array{must(offer.as<Offer>()).ticket()}, blocks, 1024, {}))));
  }

  TestCache cache{{.blocks = 64, .block_size = 16, .kv_heads = 8, .head_size = 128}};
  Fault fault;
  std::shared_ptr<AgentCore> core;
};

TEST(Lanes, OneRequestIsStripedOverAll) {
  Side prefill(3);
  Side decode(1);
  prefill.cache.write(all_blocks(), {0, 1024}, 1);
  std::mutex mutex;
  std::set<std::thread::id> senders;
  // A lane that has sent a chunk stands still until all have.
  prefill.fault.on_submit = [&] {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    for (bool all = false; !all && std::chrono::steady_clock::now() < deadline; sched_yield()) {
      const std::scoped_lock lock(mutex);
      senders.insert(std::this_thread::get_id());
      all = senders.size() == 3;
    }
  };
  must(decode.pull_from(prefill).wait());
  EXPECT_TRUE(decode.cache.holds_only(all_blocks(), {0, 1024}, 1));
  const std::scoped_lock lock(mutex);
  EXPECT_EQ(senders.size(), 3);
}

TEST(Lanes, ALinkThatIsSlowToSetUpHoldsUpNoLinkThatIsUp) {
  Side prefill(1);
  Side known(1);
  Side fresh(1);
  std::promise<void> connecting;
  std::promise<void> go_on;
  prefill.fault.on_connect = [&, links = 0]() mutable {
    if (++links != 2) return;
    connecting.set_value();
    go_on.get_future().wait();
  };
  must(known.pull_from(prefill).wait());
  const Handle waiting = fresh.pull_from(prefill);
  connecting.get_future().wait();
  EXPECT_TRUE(known.pull_from(prefill).wait(20));
  EXPECT_FALSE(waiting.done());
  go_on.set_value();
  must(waiting.wait());
}

}  // namespace
}  // namespace kvlane::test
