// Which way a hand-off between GPUs takes, and what it asks of the driver. The fault suite has the
// same routes between two processes.
#include <gmock/gmock.h>

#include <future>

#include "agent/agent_core.h"
#include "kvlane/allocation.h"
#include "protocol/requests.h"
#include "tests/device/rig.h"
#include "tests/support/log_of.h"
#include "tests/transport/strict_provider.h"

namespace kvlane::test {
namespace {

using testing::HasSubstr;

constexpr std::int64_t kBlocks = 8;
constexpr std::int64_t kBlockBytes = 1 << 20;

enum class Held : std::uint8_t { plain, allocated, piecewise, second_gpu, host };

// An agent whose cache is one plane of bytes.
struct RouteEnd {
  explicit RouteEnd(Held held, const AgentOptions& options = {})
      : holder(held == Held::host         ? nullptr
               : held == Held::second_gpu ? must(Gpu::open({DeviceKind::cuda, 1}))
                                          : &gpu()) {
    TensorView array{nullptr,
                     DType::uint8,
                     holder != nullptr ? holder->device() : Device(),
                     {kBlocks, 1, 1, kBlockBytes}};
    if (held == Held::allocated || held == Held::host) {
      const Allocation made = must(allocate(array.shape, array.dtype, array.device));
      memory = {made.owner, static_cast<std::byte*>(made.array.data)};
    } else if (held == Held::piecewise) {
      memory = {std::shared_ptr<void>(), Reservation(4, {0, 1, 2, 3}).data};
    } else {
      memory = must(holder->allocate(MemoryKind::device, kBlocks * kBlockBytes));
    }
    array.data = memory.get();
    core = must(AgentCore::create(
        std::make_shared<const LocalCache>(must(LocalCache::create({{{array}}}, {}))), options,
        [&](const transport::Options& settings) {
#ifdef KVLANE_HAS_LIBFABRIC
          if (!options.provider.empty()) return make_strict_transport(settings);
#endif
          return transport::create(options.transport, settings);
        }));
  }
  RouteEnd(const RouteEnd&) = delete;
  RouteEnd& operator=(const RouteEnd&) = delete;
  ~RouteEnd() { core->close(); }

  void write(const Bytes& bytes) const {
    if (holder != nullptr) return must(upload(*holder, bytes, memory.get()));
    std::ranges::copy(bytes, memory.get());
  }
  [[nodiscard]] Bytes read() const {
    if (holder == nullptr) return {memory.get(), memory.get() + kBlocks * kBlockBytes};
    Bytes bytes(kBlocks * kBlockBytes);
    must(download(*holder, memory.get(), bytes));
    return bytes;
  }

  Gpu* holder;
  std::shared_ptr<std::byte> memory;
  std::shared_ptr<AgentCore> core;
};

// Returns the route.
std::string move_all(const RouteEnd& prefill, const RouteEnd& decode) {
  const Blocks blocks{7, 1, 2, 3, 0, 6, 5, 4};
  const Offer offer = must(must(prefill.core->offer(must(protocol::make_offer(
                                    prefill.core->cache(), "r", blocks, kBlocks, {}, {1, 2}))))
                               .as<Offer>());
  const Pull pull =
      must(must(decode.core->pull(must(protocol::make_pull(
                    decode.core->cache(), std::array{offer.ticket()}, blocks, kBlocks, {}))))
               .as<Pull>());
  must(pull.wait(kPatience));
  must(offer.wait(kPatience));
  return pull.transport();
}

// The same, with fresh bytes that it checks.
std::string route_between(const RouteEnd& prefill, const RouteEnd& decode) {
  static std::mt19937 random(1);
  Bytes values(kBlocks * kBlockBytes);
  std::ranges::generate(values, [] { return static_cast<std::byte>(random()); });
  prefill.write(values);
  std::string route = move_all(prefill, decode);
  EXPECT_TRUE(decode.read() == values) << route;
  return route.substr(route.starts_with("mapped") ? 0 : route.find(' ') + 1);
}

AgentOptions allowing() { return {.allow_direct = true}; }

TEST(GpuRoutes, OnOneHostTheRingIsTheDefaultAndACacheIsMappedIfItMayBe) {
  const RouteEnd decode(Held::plain);
  EXPECT_EQ(route_between(RouteEnd(Held::plain), decode), "device memory");
  EXPECT_EQ(route_between(RouteEnd(Held::plain, allowing()), decode), "device memory");
  EXPECT_EQ(route_between(RouteEnd(Held::allocated), decode), "mapped device memory");
  EXPECT_EQ(route_between(RouteEnd(Held::allocated, {.path = "packed"}), decode), "device memory");
  EXPECT_EQ(route_between(RouteEnd(Held::plain, allowing()), RouteEnd(Held::piecewise, allowing())),
            "mapped device memory");
  EXPECT_EQ(route_between(RouteEnd(Held::allocated), RouteEnd(Held::host)), "shared memory");
  EXPECT_EQ(route_between(RouteEnd(Held::host), decode), "shared memory");
}

TEST(GpuRoutes, AnAllocatedArrayIsZeroed) {
  EXPECT_EQ(RouteEnd(Held::allocated).read(), Bytes(kBlocks * kBlockBytes));
}

TEST(GpuRoutes, WhatCannotBeExportedFallsBackAndSaysWhy) {
  EXPECT_THAT(log_of([] {
                EXPECT_EQ(route_between(RouteEnd(Held::piecewise, allowing()),
                                        RouteEnd(Held::plain, allowing())),
                          "device memory");
              }),
              HasSubstr("expandable_segments"));
  EXPECT_THAT(log_of([] {
                EXPECT_EQ(route_between(RouteEnd(Held::plain, {.device_staging_bytes = 0}),
                                        RouteEnd(Held::plain)),
                          "shared memory");
              }),
              HasSubstr("no staging on a GPU"));
}

TEST(GpuRoutes, ReadsThatWouldBeEmulatedAreNotTakenEvenIfAskedFor) {
  const AgentOptions insisting{.shared_memory = false, .path = "direct"};
  for (const auto& [from, to] : {std::pair{Held::plain, Held::host}, {Held::host, Held::plain}}) {
    EXPECT_THAT(log_of([&, from = from, to = to] {
                  EXPECT_EQ(route_between(RouteEnd(from, insisting), RouteEnd(to, insisting)),
                            "tcp/lo");
                }),
                HasSubstr("would only emulate reads"));
  }
}

TEST(GpuRoutes, TheStagingKeepsToItsBudgetsAndIsNoLongerThereAfterClose) {
  const RouteEnd prefill(Held::plain,
                         {.staging_bytes = 16 << 20, .device_staging_bytes = 32 << 20});
  EXPECT_EQ(prefill.core->stats().staging_bytes, (8 + 32) << 20);
  const RouteEnd remote(
      Held::plain, {.shared_memory = false, .staging_bytes = 16 << 20, .device_staging_bytes = 0});
  EXPECT_EQ(remote.core->stats().staging_bytes, 8 << 20);
  prefill.core->close();
  EXPECT_EQ(prefill.core->stats().staging_bytes, 0);
}

TEST(GpuRoutesOnTheStandIn, EachWayThatFailsLeavesTheNext) {
  NEED_STAND_IN();
  const RouteEnd prefill(Held::allocated);
  {
    const Forbidden no_peers("cuCtxEnablePeerAccess");
    EXPECT_THAT(log_of([&] {
                  EXPECT_EQ(route_between(prefill, RouteEnd(Held::second_gpu)), "shared memory");
                }),
                HasSubstr("cuda:1 can't reach cuda:0"));
    const Forbidden no_pinning("cuMemHostRegister");
    EXPECT_THAT(route_between(prefill, RouteEnd(Held::second_gpu)),
                testing::ContainsRegex("/memory|tcp/lo"));
  }
  EXPECT_EQ(route_between(prefill, RouteEnd(Held::second_gpu)), "mapped device memory");
  EXPECT_EQ(route_between(RouteEnd(Held::plain), RouteEnd(Held::second_gpu)), "device memory");
  EXPECT_THAT(log_of([&] {
                EXPECT_EQ(route_between(RouteEnd(Held::plain,
                                                 {.device_staging_bytes = std::int64_t{1} << 36}),
                                        RouteEnd(Held::plain)),
                          "shared memory");
              }),
              HasSubstr("lower device_staging_bytes"));
}

// Counts what a second hand-off asks of the stand-in.
void check_is_lean(const RouteEnd& prefill, const RouteEnd& decode, std::int64_t launches) {
  std::vector<CallCount> none;
  for (const char* function : {"cuMemAlloc", "cuMemHostAlloc", "cuMemHostRegister",
                               "cuIpcOpenMemHandle", "cuStreamCreateWithPriority"})
    none.emplace_back(function);
  const CallCount launched("cuLaunchKernel");
  const CallCount pushes("cuCtxPushCurrent");
  const int regions = StrictProvider::regions;
  move_all(prefill, decode);
  EXPECT_EQ(launched.since(), launches);
  EXPECT_LE(pushes.since(), 4);  // The two calls, and their events' ends.
  EXPECT_EQ(StrictProvider::regions, regions);
  for (const CallCount& count : none) EXPECT_EQ(count.since(), 0);
}

TEST(GpuRoutesOnTheStandIn, ALinkThatIsUpLaunchesOnceForAChunkAndAllocatesNothing) {
  NEED_STAND_IN();
  for (const auto& [held, shared_memory, launches] :
       {std::tuple{Held::plain, true, 6}, {Held::allocated, true, 1}, {Held::plain, false, 6}}) {
    const RouteEnd prefill(held, {.shared_memory = shared_memory});
    const RouteEnd decode(Held::plain);
    route_between(prefill, decode);
    check_is_lean(prefill, decode, launches);
  }
}

TEST(GpuRoutesOnTheStandIn, CloseWaitsUntilAPeersKernelsHaveLeftTheCache) {
  NEED_STAND_IN();
  RouteEnd prefill(Held::plain, allowing());
  const RouteEnd decode(Held::plain, allowing());
  const Offer offer = must(must(prefill.core->offer(must(protocol::make_offer(
                                    prefill.core->cache(), "r", Blocks{0}, 1, {}, {1, 2}))))
                               .as<Offer>());
  const CallCount launches("cuLaunchKernel");
  DRIVER(stand_in_freeze)(true);
  const Handle pull = must(decode.core->pull(must(
      protocol::make_pull(decode.core->cache(), std::array{offer.ticket()}, Blocks{0}, 1, {}))));
  while (launches.since() == 0) std::this_thread::yield();
  auto closed = std::async(std::launch::async, [&] { prefill.core->close(); });
  EXPECT_EQ(closed.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  EXPECT_FALSE(pull.done());
  DRIVER(stand_in_freeze)(false);
  closed.get();
  prefill.memory.reset();
  DRIVER(stand_in_finish_all)();  // It would abort on work that is left for that memory.
  EXPECT_TRUE(fails(pull.wait(kPatience), ErrorKind::cancelled));
}

#ifdef KVLANE_HAS_LIBFABRIC
// A stand-in for a card reads the stand-in driver's memory.
class CardsOnTheStandIn : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    NEED_STAND_IN();
    StrictProvider::copy = DRIVER(stand_in_card_copy);
    StrictProvider::reaches_gpus = true;
  }

  static AgentOptions options(bool direct = false) {
    return {.shared_memory = false, .provider = GetParam(), .allow_direct = direct};
  }
  static std::string card(const char* how) { return GetParam() + "/strict" + how; }
};

TEST_P(CardsOnTheStandIn, ChunksGoFromArenaToArena) {
  const RouteEnd prefill(Held::plain, options());
  const RouteEnd decode(Held::second_gpu, options());
  const RouteEnd host(Held::host, options());
  EXPECT_EQ(route_between(prefill, decode), card(" gpudirect"));
  EXPECT_EQ(decode.core->stats().staging_bytes, (32 + 256) << 20);
  EXPECT_THAT(Metrics::render(std::array<const Metrics*, 1>{&prefill.core->metrics()}, false),
              HasSubstr(card(" gpudirect")));
  check_is_lean(prefill, decode, 6);
  EXPECT_EQ(route_between(prefill, host), card(""));
  EXPECT_EQ(route_between(host, decode), card(" gpudirect"));
}

TEST_P(CardsOnTheStandIn, ReadsGoStraightIntoTheCacheAndAreFlushed) {
  const CallCount flushes("cuFlushGPUDirectRDMAWrites");
  const RouteEnd prefill(Held::plain, options(true));
  const RouteEnd decode(Held::second_gpu, options(true));
  EXPECT_EQ(route_between(prefill, decode), card(" direct"));
  EXPECT_EQ(flushes.since(), 1);  // For each piece, and the cache fits in one.
  check_is_lean(prefill, decode, 0);
}

TEST_P(CardsOnTheStandIn, WithoutGpuDirectTheyGoThroughPinnedSlotsAndNeverDirect) {
  StrictProvider::reaches_gpus = false;
  const RouteEnd prefill(Held::plain, options(true));
  const RouteEnd decode(Held::second_gpu, options(true));
  EXPECT_EQ(route_between(prefill, decode), card(""));
  check_is_lean(prefill, decode, 6);
}

INSTANTIATE_TEST_SUITE_P(Providers, CardsOnTheStandIn, testing::Values("verbs", "cxi"),
                         [](const auto& provider) { return provider.param; });
#endif

}  // namespace
}  // namespace kvlane::test
