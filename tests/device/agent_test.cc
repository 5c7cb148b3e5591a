#include "kvlane/agent.h"

#include <chrono>
#include <thread>

#include "protocol/requests.h"
#include "tests/device/rig.h"
#include "tests/faults/faulty_transport.h"

namespace kvlane::test {
namespace {

using enum ErrorKind;

constexpr double kAMoment = 0.05;
// 8 KiB a token, so this makes 3 chunks.
constexpr std::int64_t kTokens = 1024;
CacheShape wide() { return {.blocks = 70, .block_size = 16, .kv_heads = 8, .head_size = 128}; }

struct Rank {
  Rank(const CacheShape& shape, Place place, bool shared_memory)
      : cache(shape, place),
        agent(must(Agent::create(
            cache.cache(), {.shared_memory = shared_memory, .device_staging_bytes = 32 << 20}))) {}

  PlacedCache cache;
  Agent agent;
};

class DeviceAgents : public testing::TestWithParam<bool> {
 protected:
  DeviceAgents() { prefill_.cache.host.write(from_, {0, kTokens}, 1); }

  Offer offer(const OfferOptions& options = {}) {
    return must(prefill_.agent.offer("request", from_, kTokens, options));
  }
  Pull pull(const Offer& offered, const PullOptions& options = {}) {
    return must(decode_.agent.pull(std::array{offered.ticket()}, to_, kTokens, options));
  }
  testing::AssertionResult arrived() {
    return decode_.cache.download().holds_only(to_, {0, kTokens}, 1);
  }

  // An agent on a transport of the test's own.
  static std::shared_ptr<AgentCore> start(PlacedCache& cache, Fault& fault) {
    return must(make_faulty_agent(must(LocalCache::create(cache.layers(), cache.host.options())),
                                  {.shared_memory = GetParam()}, fault));
  }

  std::mt19937_64 random_{1};
  Blocks from_ = random_blocks(64, 70, random_);
  Blocks to_ = random_blocks(64, 70, random_);
  Rank prefill_{wide(), Place::device, GetParam()};
  Rank decode_{wide(), Place::device, GetParam()};
};

TEST_P(DeviceAgents, CachesOfAnyShapeOnEitherDeviceFeedEachOther) {
  CacheShape narrow = wide();
  narrow.block_size = 24;
  narrow.dtype = DType::float8_e4m3fn;
  narrow.order = "blphtd";
  for (const auto& [source, target] :
       {std::pair(wide(), wide()), {wide(), narrow}, {narrow, wide()}}) {
    std::optional<TestCache> expected;
    for (const auto& [there, here] : {std::pair(Place::pageable, Place::pageable),
                                      {Place::device, Place::device},
                                      {Place::device, Place::pageable},
                                      {Place::pageable, Place::device}}) {
      Rank prefill(source, there, GetParam());
      Rank decode(target, here, GetParam());
      prefill.cache.host.write(from_, {0, 500}, 1);
      prefill.cache.upload();
      const Offer offered = must(prefill.agent.offer("request", from_, 500));
      must(must(decode.agent.pull(std::array{offered.ticket()}, to_, 499, {.skip_tokens = 7}))
               .wait(kPatience));
      if (!expected) expected = decode.cache.download();
      EXPECT_TRUE(decode.cache.download().equals(*expected));
      EXPECT_FALSE(expected->untouched());
      must(offered.wait(kPatience));
    }
  }
}

TEST(MappedDeviceAgents, OneCopyReshardsAndConvertsAsTheCpuDoes) {
  CacheShape narrow = wide();
  narrow.block_size = 24;
  narrow.dtype = DType::float8_e4m3fn;
  narrow.order = "blphtd";
  CacheShape half = wide();
  half.tp_size = 2;
  half.tp_rank = 1;
  std::mt19937_64 random(1);
  const Blocks from = random_blocks(64, 70, random);
  const Blocks to = random_blocks(64, 70, random);
  for (const auto& [source, target] : {std::pair(wide(), narrow), {narrow, half}, {wide(), half}}) {
    std::optional<TestCache> expected;
    for (const Place place : {Place::pageable, Place::device}) {
      PlacedCache src(source, place);
      PlacedCache dst(target, place);
      src.host.write(from, {0, 500}, 1);
      src.upload();
      const AgentOptions options{.allow_direct = place == Place::device, .device_staging_bytes = 0};
      Agent prefill = must(Agent::create(src.cache(), options));
      Agent decode = must(Agent::create(dst.cache(), options));
      const Offer offered = must(prefill.offer("request", from, 500));
      const Pull pulled =
          must(decode.pull(std::array{offered.ticket()}, to, 499, {.skip_tokens = 7}));
      must(pulled.wait(kPatience));
      EXPECT_EQ(pulled.transport() == "mapped device memory", place == Place::device);
      if (!expected) expected = dst.download();
      EXPECT_TRUE(dst.download().equals(*expected));
      EXPECT_FALSE(expected->untouched());
    }
  }
}

TEST_P(DeviceAgents, AnOfferIsNotReadBeforeTheCallersStreamOrEvent) {
  for (const bool as_event : {false, true}) {
    const Bytes written(prefill_.cache.host.memory().begin(), prefill_.cache.host.memory().end());
    prefill_.cache.placed().write(Bytes(written.size()));
    HeldStream engine(written, &prefill_.cache.placed());
    const Pull pulled = pull(offer({.after = engine.after(as_event)}));
    EXPECT_TRUE(fails(pulled.wait(kAMoment), still_running));
    engine.release();
    must(pulled.wait(kPatience));
    EXPECT_TRUE(arrived());
  }
}

TEST_P(DeviceAgents, APullWritesNothingBeforeTheCallersStreamAndHoldsUpNoOther) {
  prefill_.cache.upload();
  HeldStream engine(decode_.cache.host.memory(), &decode_.cache.placed());
  const Pull held = pull(offer(), {.after = engine.after(/*as_event=*/false)});
  const Pull cancelled = pull(offer(), {.after = engine.after(/*as_event=*/false)});
  EXPECT_TRUE(fails(held.wait(kAMoment), still_running));
  cancelled.cancel();
  EXPECT_TRUE(decode_.cache.download().untouched() || engine.expired());
  // So nothing on its way waits for the whole GPU either.
  must(pull(offer()).wait(kPatience));
  EXPECT_TRUE(arrived());
  engine.finish();
  must(held.wait(kPatience));
  EXPECT_TRUE(arrived());
}

TEST_P(DeviceAgents, LayersAreMarkedReadyWithoutWaitingForTheirStream) {
  const Offer offered = offer({.ready = false});
  const Pull pulled = pull(offered);
  HeldStream engine(prefill_.cache.host.memory(), &prefill_.cache.placed());
  must(offered.mark_ready({.layer = 0, .after = engine.after(/*as_event=*/false)}));
  EXPECT_TRUE(fails(offered.mark_ready({.layer = 2}), invalid_argument, "layer is 2"));
  EXPECT_TRUE(fails(pulled.wait_layer(0, kAMoment), still_running));
  engine.release();
  must(pulled.wait_layer(0, kPatience));
  EXPECT_TRUE(fails(pulled.wait_layer(1, kAMoment), still_running));
  must(offered.mark_ready());
  must(pulled.wait(kPatience));
  EXPECT_TRUE(arrived());
}

TEST_P(DeviceAgents, ALayerIsSentWhileEventsOfLaterOnesWaitInTheirStream) {
  prefill_.cache.upload();
  const Offer offered = offer({.ready = false});
  must(offered.mark_ready({.layer = 0}));
  HeldStream engine;
  for (std::int64_t tokens = 16; tokens <= kTokens; tokens += 16)
    must(offered.mark_ready({1, tokens, engine.after(/*as_event=*/true)}));
  const Pull pulled = pull(offered);
  must(pulled.wait_layer(0, kPatience));
  EXPECT_TRUE(!pulled.done() || engine.expired());
  engine.release();
  must(pulled.wait(kPatience));
  EXPECT_TRUE(arrived());
}

TEST_P(DeviceAgents, OnTheStandInNoRequestEndsWhileItsKernelIsQueued) {
  NEED_STAND_IN();
  for (const bool gathers : {true, false}) {
    Rank host(wide(), Place::pageable, GetParam());
    const CallCount launches("cuLaunchKernel");
    DRIVER(stand_in_freeze)(true);
    const Offer offered = must((gathers ? prefill_ : host).agent.offer("request", from_, 64));
    const Pull pulled =
        must((gathers ? host : decode_).agent.pull(std::array{offered.ticket()}, to_, 64));
    while (launches.since() == 0) std::this_thread::yield();
    const Handle& request = gathers ? static_cast<const Handle&>(offered) : pulled;
    request.cancel(/*wait=*/false);
    EXPECT_TRUE(fails(request.wait(kAMoment), still_running));
    DRIVER(stand_in_freeze)(false);
    EXPECT_TRUE(fails(request.wait(kPatience), cancelled));
  }
}

TEST_P(DeviceAgents, AfterACancelOrACloseNothingMoreIsWritten) {
  prefill_.cache.upload();
  for (int round = 0; round <= 10; ++round) {
    decode_.cache.host.poison();
    decode_.cache.upload();
    const Pull pulled = pull(offer());
    std::ignore = pulled.wait_layer(0, round * 0.002);
    if (round == 10) {
      decode_.agent.close();
    } else {
      pulled.cancel();
    }
    ASSERT_TRUE(pulled.done());
    const Bytes at_end = decode_.cache.placed().read();
    if (on_stand_in()) DRIVER(stand_in_finish_all)();
    ASSERT_TRUE(decode_.cache.placed().read() == at_end);
  }
}

TEST_P(DeviceAgents, OnTheStandInAFailedCallCostsOneRequest) {
  NEED_STAND_IN();
  prefill_.cache.upload();
  // The first two calls are those of offer and pull themselves.
  for (std::int64_t calls = 2; calls < 20; ++calls) {
    DRIVER(stand_in_fail_after)(calls);
    const Offer offered = offer();
    EXPECT_TRUE(fails(pull(offered).wait(kPatience), io, "a planted fault")) << calls;
    EXPECT_TRUE(fails(offered.wait(kPatience), io));
    const Bytes at_end = decode_.cache.placed().read();
    DRIVER(stand_in_finish_all)();
    ASSERT_TRUE(decode_.cache.placed().read() == at_end);
  }
  must(pull(offer()).wait(kPatience));
  EXPECT_TRUE(arrived());
}

TEST_P(DeviceAgents, AFlippedBitIsFoundOnTheGpu) {
  prefill_.cache.upload();
  Fault fault;
  fault.arm(2, {"flip", 100'001});
  const auto decode = start(decode_.cache, fault);
  const auto spec =
      protocol::make_pull(decode->cache(), std::array{offer().ticket()}, to_, kTokens, {});
  EXPECT_TRUE(
      fails(must(decode->pull(must(spec))).wait(kPatience), corrupt, "failed its checksum"));
  decode->close();
}

INSTANTIATE_TEST_SUITE_P(Paths, DeviceAgents, testing::Bool(),
                         [](const auto& shared) { return shared.param ? "shared_memory" : "tcp"; });

}  // namespace
}  // namespace kvlane::test
