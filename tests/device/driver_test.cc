// How kvlane uses the driver: contexts, captures, reserved memory and callers' events.
#include <gmock/gmock.h>

#include <future>

#include "agent/agent_core.h"
#include "agent/system.h"
#include "kvlane/blocks.h"
#include "protocol/requests.h"
#include "tests/device/rig.h"
#include "tests/faults/faulty_transport.h"
#include "tests/support/sysfs.h"

namespace kvlane::test {
namespace {

using enum ErrorKind;

struct ThreadState {
  static ThreadState get() {
    ThreadState state;
    EXPECT_EQ(DRIVER(cuCtxGetCurrent)(&state.context), CUDA_SUCCESS);
    EXPECT_EQ(DRIVER(cuThreadExchangeStreamCaptureMode)(&state.mode), CUDA_SUCCESS);
    CUstreamCaptureMode mode = state.mode;
    EXPECT_EQ(DRIVER(cuThreadExchangeStreamCaptureMode)(&mode), CUDA_SUCCESS);
    return state;
  }

  friend bool operator==(const ThreadState&, const ThreadState&) = default;

  CUcontext context = nullptr;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
};

// An engine's capture of a graph, in the strictest mode. Its thread is as PyTorch leaves one.
class Capturing {
 public:
  Capturing() {
    const auto visit = must(Gpu::visit(&gpu()));
    context_ = ThreadState::get().context;
  }

  // Returns how the capture has ended.
  CUresult during(const std::function<void(After)>& body) {
    auto* stream = static_cast<CUstream>(stream_->handle());
    EXPECT_EQ(DRIVER(cuCtxPushCurrent)(context_), CUDA_SUCCESS);
    EXPECT_EQ(DRIVER(cuStreamBeginCapture)(stream, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
    body({.stream = stream});
    CUgraph graph = nullptr;
    const CUresult ended = DRIVER(cuStreamEndCapture)(stream, &graph);
    EXPECT_EQ(DRIVER(cuCtxPopCurrent)(&context_), CUDA_SUCCESS);
    return ended;
  }

 private:
  std::unique_ptr<Stream> stream_ = must(gpu().make_stream());
  CUcontext context_ = nullptr;
};

TEST(Driver, ALibraryIsStartedRunAndStoppedWithTheCachesContextAndCannotSpoilACapture) {
  PlacedCache cache({});
  const ThreadState outside = ThreadState::get();
  const ThreadState inside = [] {
    const auto visit = must(Gpu::visit(&gpu()));
    return ThreadState::get();
  }();
  EXPECT_NE(inside.context, nullptr);
  EXPECT_EQ(inside.mode, CU_STREAM_CAPTURE_MODE_RELAXED);

  std::vector<ThreadState> seen;
  Fault fault;
  std::mutex mutex;
  fault.on_connect = fault.on_submit = fault.on_close = [&] {
    const std::scoped_lock lock(mutex);
    seen.push_back(ThreadState::get());
  };
  const auto core = must(AgentCore::create(
      std::make_shared<const LocalCache>(must(LocalCache::create(cache.layers(), {}))), {},
      [&](const transport::Options& options) {
        fault.on_connect();
        return Result<std::unique_ptr<transport::Transport>>(std::make_unique<FaultyTransport>(
            must(transport::create("auto", options)), fault, options.gpu));
      }));
  const Offer offer = must(
      must(core->offer(must(protocol::make_offer(core->cache(), "r", Blocks{0}, 1, {}, {1, 2}))))
          .as<Offer>());
  PlacedCache other({});
  Agent decode = must(Agent::create(must(Cache::create(other.layers()))));
  must(must(decode.pull(std::array{offer.ticket()}, Blocks{0}, 1)).wait(kPatience));
  core->close();
  EXPECT_EQ(seen, std::vector(4, inside));
  EXPECT_EQ(ThreadState::get(), outside);
}

TEST(Driver, AHandOffLeavesAnotherStreamsCaptureAloneAndIsNoPartOfOne) {
  PlacedCache src({});
  PlacedCache dst({});
  src.host.write(Blocks{3}, {0, 4}, 1);
  src.upload();
  const auto own = must(gpu().make_stream());
  const After after{.stream = own->handle()};
  const CUresult ended = Capturing().during([&](const After& captured) {
    Agent prefill = must(Agent::create(src.cache()));
    Agent decode = must(Agent::create(dst.cache()));
    EXPECT_TRUE(
        fails(prefill.offer("r", Blocks{3}, 4, {.after = captured}), unsupported, "CUDA graph"));
    const Offer offer = must(prefill.offer("r", Blocks{3}, 4, {.after = after}));
    must(must(decode.pull(std::array{offer.ticket()}, Blocks{5}, 4, {.after = after}))
             .wait(kPatience));
  });
  EXPECT_EQ(ended, CUDA_SUCCESS);
  EXPECT_TRUE(dst.download().holds_only(Blocks{5}, {0, 4}, 1));
}

TEST(Driver, OnlyTheMappedPartOfAReservationIsTaken) {
  const auto visit = must(Gpu::visit(&gpu()));
  const Reservation reservation(6, {0, 1, 2, 4});
  const std::size_t granule = reservation.granule;
  std::byte* data = reservation.data;
  const auto copy_within = [&](std::int64_t granules) {
    const TensorView array{.data = data,
                           .device = gpu().device(),
                           .shape = {granules, static_cast<std::int64_t>(granule)}};
    return insert_blocks_to_device(array, array, Blocks{0}, Blocks{2});
  };
  const Bytes sevens(granule, std::byte{7});
  must(upload(gpu(), sevens, data));
  must(copy_within(3));
  must(wait_for(&gpu(), {}));
  Bytes copied(granule);
  must(download(gpu(), data + 2 * granule, copied));
  EXPECT_TRUE(copied == sevens);

  for (const std::int64_t granules : {4, 5, 6})
    EXPECT_TRUE(fails(copy_within(granules), invalid_argument, "not all of it")) << granules;
  ASSERT_EQ(DRIVER(cuMemUnmap)(std::bit_cast<CUdeviceptr>(data + granule), granule), CUDA_SUCCESS);
  EXPECT_TRUE(fails(copy_within(3), invalid_argument, "not all of it"));
}

TEST(Driver, AMarkStandsWhenItsEventIsRecordedInAnotherStreamOrDestroyed) {
  const auto idle = must(gpu().make_stream());
  Marker marker;
  HeldStream engine;
  const After after = engine.after(/*as_event=*/true);
  const SharedEvent mark = must(marker.mark(&gpu(), after));
  {
    const auto visit = must(Gpu::visit(&gpu()));
    ASSERT_EQ(DRIVER(cuEventRecord)(static_cast<CUevent>(after.event),
                                    static_cast<CUstream>(idle->handle())),
              CUDA_SUCCESS);
  }
  std::ignore = engine.after(/*as_event=*/true);  // That destroys the first.
  for (int query = 0; query < 10; ++query) EXPECT_TRUE(!must(mark->done()) || engine.expired());
  engine.release();
  must(mark->wait());
}

TEST(DriverOnTheStandIn, EventsThatAreDoneOrWaitedForParkNoWaitAndOthersShareARelay) {
  NEED_STAND_IN();
  const auto idle = must(gpu().make_stream());
  Marker marker;
  HeldStream other;
  HeldStream engine;
  const CallCount streams("cuStreamCreateWithPriority");
  const CallCount waits("cuStreamWaitEvent");
  const SharedEvent past = must(idle->record());
  EXPECT_TRUE(must(must(marker.mark(&gpu(), {.event = past->handle()}))->done()));
  must(idle->wait_for(past->handle()));
  must(wait_for(&gpu(), {.event = must(idle->record())->handle()}));
  must(marker.mark(&gpu(), engine.after(/*as_event=*/false)));
  EXPECT_EQ(streams.since(), 0);
  EXPECT_EQ(waits.since(), 1);  // This test's own.

  // A batch of offers, each with a mark for every layer.
  for (int layer = 0; layer < 16; ++layer) {
    const After computed = engine.after(/*as_event=*/true);
    for (std::uint64_t offer = 0; offer < 16; ++offer) must(marker.mark(&gpu(), computed, offer));
  }
  EXPECT_EQ(streams.since(), 1);
  const SharedEvent unrelated = must(marker.mark(&gpu(), other.after(/*as_event=*/true), 99));
  other.release();
  must(unrelated->wait());
}

// Without these, the tests above could pass on a driver that enforces nothing.
TEST(StandInDeathTest, TheHostFaultsOnItsMemoryAndSeesNothingWithoutAWait) {
  NEED_STAND_IN();
  const DeviceBytes array(Bytes(8, std::byte{1}));
  EXPECT_DEATH(
      std::ignore = static_cast<int>(*static_cast<volatile std::byte*>(array.span().data())), "");
  must(must(gpu().make_stream())->zero(array.span().data(), 8));
  EXPECT_EQ(array.read(), Bytes(8, std::byte{1}));
  DRIVER(stand_in_finish_all)();
  EXPECT_EQ(array.read(), Bytes(8));
}

TEST(StandIn, ACallNeedsAContextAndAnUnsafeOneSpoilsAnotherThreadsCapture) {
  NEED_STAND_IN();
  const SharedEvent event = must(must(gpu().make_stream())->record());
  auto* handle = static_cast<CUevent>(event->handle());
  EXPECT_EQ(DRIVER(cuEventQuery)(handle), CUDA_ERROR_INVALID_CONTEXT);
  const CUresult ended = Capturing().during([&](const After&) {
    std::async(std::launch::async, [&, context = ThreadState::get().context] {
      DRIVER(cuCtxPushCurrent)(context);
      EXPECT_EQ(DRIVER(cuEventQuery)(handle), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }).get();
  });
  EXPECT_EQ(ended, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST(Gpus, HaveAPciAddressAsSysfsWritesIt) {
  std::ignore = DRIVER(cuInit);  // It loads the driver that the tests use.
  EXPECT_THAT(must(Gpu::pci_address(0)),
              testing::MatchesRegex("[0-9A-Fa-f]{4}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\\.[0-7]"));
  EXPECT_FALSE(Gpu::pci_address(1000));
}

TEST_F(Sysfs, DoctorsReportNamesTheCardsThatEachGpuWouldTake) {
  NEED_STAND_IN();
  std::ignore = DRIVER(cuInit);
  EXPECT_THAT(inspect_system(root()).devices, testing::Each(Not(testing::HasSubstr("cards"))));
  for (int gpu = 0; gpu < 2; ++gpu) add_gpu(behind_switch(gpu), gpu, 0);
  add_card(behind_switch(1), "mlx5_0", 0);
  add_card(behind_switch(0), "mlx5_1", 0);
  add_card(behind_switch(0), "mlx5_2", 0);
  const std::vector<std::string> lines = inspect_system(root()).devices;
  ASSERT_GE(lines.size(), 3U);
  EXPECT_THAT(lines[1], testing::MatchesRegex("cuda:0.*; nearest cards: mlx5_1, mlx5_2"));
  EXPECT_THAT(lines[2], testing::MatchesRegex("cuda:1.*; nearest cards: mlx5_0"));
}

}  // namespace
}  // namespace kvlane::test
