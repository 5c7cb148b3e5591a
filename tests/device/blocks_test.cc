#include "kvlane/blocks.h"

#include <future>

#include "tests/device/rig.h"

namespace kvlane::test {
namespace {

using enum ErrorKind;

class DeviceBlocks : public testing::TestWithParam<std::pair<Place, Place>> {
 protected:
  static bool within_gpu() { return GetParam().first == GetParam().second; }

  static void check(const CacheShape& source, const CacheShape& target, std::int64_t count,
                    std::mt19937_64& random) {
    PlacedCache src(source, GetParam().first, random() % 4 != 0);
    PlacedCache dst(target, GetParam().second, random() % 4 != 0);
    const Blocks from = random_blocks(count, source.blocks, random);
    const Blocks to = random_blocks(count, target.blocks, random);
    src.host.write(from, {0, count * source.block_size}, 1);
    src.upload();
    must(insert_blocks_to_device(planes_of(src.layers()), planes_of(dst.layers()), from, to,
                                 {.threads = 2}));
    if (within_gpu()) must(wait_for(&gpu(), {}));
    ASSERT_TRUE(dst.download().holds_only(to, {0, count * source.block_size}, 1));
  }

  std::mt19937_64 random_{1};
};

TEST_P(DeviceBlocks, AnyLayoutIsCopiedIntoAnyOther) {
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const CacheShape source = random_shape(random);
    CacheShape target = source;
    if (seed % 2 == 0) target.shuffle_layout(random);
    check(source, target, between(0, 12, random), random);
  }
}

TEST_P(DeviceBlocks, ALargeCopyIsRightAndWithoutStagingIsOneLaunch) {
  const CacheShape shape{
      .layers = 5, .blocks = 70, .block_size = 16, .kv_heads = 8, .head_size = 128};
  std::optional<CallCount> launches;
  if (on_stand_in()) launches.emplace("cuLaunchKernel");
  check(shape, shape, 66, random_);
  const bool staged = GetParam().first == Place::pageable || GetParam().second == Place::pageable;
  if (launches) {
    EXPECT_EQ(launches->since(), staged ? 3 : 1);
  }
}

// The engine's work overwrites whichever side is on the GPU.
TEST_P(DeviceBlocks, ItComesAfterTheCallersStreamOrEvent) {
  for (const bool as_event : {false, true}) {
    PlacedCache src({}, GetParam().first);
    PlacedCache dst({}, GetParam().second);
    src.host.write(Blocks{3}, {0, 4}, 1);
    if (GetParam().first != Place::device) src.upload();
    PlacedCache& written = GetParam().first == Place::device ? src : dst;
    HeldStream engine(written.host.memory(), &written.placed());
    const After after = engine.after(as_event);
    auto copied = std::async(std::launch::async, [&] {
      return swap_out_blocks_to_host(planes_of(src.layers()), planes_of(dst.layers()), Blocks{3},
                                     Blocks{5}, {.after = after});
    });
    const auto status = copied.wait_for(std::chrono::milliseconds(within_gpu() ? 60'000 : 30));
    engine.release();
    EXPECT_EQ(status == std::future_status::ready, within_gpu());
    must(copied.get());
    engine.finish();
    if (within_gpu()) must(wait_for(&gpu(), {}));
    EXPECT_TRUE(dst.download().holds_only(Blocks{5}, {0, 4}, 1));
  }
}

INSTANTIATE_TEST_SUITE_P(Places, DeviceBlocks,
                         testing::Values(std::pair(Place::device, Place::device),
                                         std::pair(Place::pinned, Place::device),
                                         std::pair(Place::device, Place::pinned),
                                         std::pair(Place::pageable, Place::device),
                                         std::pair(Place::device, Place::pageable)));

TEST(DeviceBlocksMixed, APinnedSourceBesideAPageableOneIsReadAfterTheStream) {
  PlacedCache pinned({}, Place::pinned);
  PlacedCache pageable({}, Place::pageable);
  PlacedCache dst({});
  for (PlacedCache* cache : {&pinned, &pageable}) cache->host.write(Blocks{3}, {0, 4}, 1);
  TensorTuple src = planes_of(pinned.layers());
  src.back() = planes_of(pageable.layers()).back();
  HeldStream engine(pinned.host.memory(), &pinned.placed());
  engine.release();
  must(insert_blocks_to_device(src, planes_of(dst.layers()), Blocks{3}, Blocks{5},
                               {.after = engine.after(/*as_event=*/false)}));
  EXPECT_TRUE(dst.download().holds_only(Blocks{5}, {0, 4}, 1));
  EXPECT_TRUE(fails(insert_blocks_to_device(src, src, Blocks{3}, Blocks{5},
                                            {.after = engine.after(/*as_event=*/true)}),
                    invalid_argument, "the host's"));
}

TEST(DeviceErrors, WhatIsNotWhereItIsSaidToBeIsRefused) {
  PlacedCache src({});
  PlacedCache dst({});
  PlacedCache host({}, Place::pageable);
  const auto copy_with = [&](auto change) {
    TensorTuple to = planes_of(dst.layers());
    for (auto& array : to) change(*array);
    return insert_blocks_to_device(planes_of(src.layers()), to, Blocks{0}, Blocks{0});
  };
  TensorView too_long = *planes_of(dst.layers())[0];
  too_long.shape[0] = 1 << 24;
  EXPECT_TRUE(
      fails(insert_blocks_to_device(*planes_of(src.layers())[0], too_long, Blocks{0}, Blocks{0}),
            invalid_argument, "not all of it"));
  EXPECT_FALSE(copy_with([](auto& a) { a.device.index = 63; }));
  TensorTuple mixed = planes_of(dst.layers());
  mixed.back() = planes_of(host.layers()).back();
  EXPECT_TRUE(fails(insert_blocks_to_device(planes_of(src.layers()), mixed, Blocks{0}, Blocks{0}),
                    invalid_argument, "from cuda:0 to cpu"));

  std::vector<Layer> layers = dst.layers();
  layers[1][0] = host.layers()[1][0];
  EXPECT_TRUE(fails(Cache::create(layers), invalid_argument, "layer 1, plane 0: it is on cpu"));
  layers[1][0].array.device = gpu().device();
  EXPECT_TRUE(fails(Cache::create(layers), invalid_argument, "not all of it is in that GPU's"));
  EXPECT_TRUE(dst.download().untouched());
  EXPECT_TRUE(fails(gpu().allocate(MemoryKind::device, std::size_t{1} << 44), exhausted));
}

TEST(TwoGpusOnTheStandIn, BlocksAreCopiedInOneLaunchOrByWayOfTheHost) {
  NEED_STAND_IN();
  constexpr std::int64_t kBlockBytes = 1 << 20;
  const Reservation piecewise(6, {0, 1, 2, 3, 4, 5});
  Gpu& second = *must(Gpu::open({DeviceKind::cuda, 1}));
  std::mt19937_64 random(1);
  const Bytes values = random_bytes(12 * kBlockBytes, random);
  const DeviceBytes plain(values);
  must(upload(gpu(), values, piecewise.data));
  const Blocks order{11, 3, 4, 0, 1, 2, 5, 6, 10, 9, 8, 7};
  const auto launches_of_a_copy_from = [&](std::byte* source) {
    const auto there = must(second.allocate(MemoryKind::device, values.size()));
    const CallCount launches("cuLaunchKernel");
    must(insert_blocks_to_device(
        TensorView{.data = source, .device = gpu().device(), .shape = {12, kBlockBytes}},
        TensorView{.data = there.get(), .device = second.device(), .shape = {12, kBlockBytes}},
        order, order));
    const std::int64_t count = launches.since();
    Bytes copied(values.size());
    must(download(second, there.get(), copied));
    EXPECT_TRUE(copied == values);
    return count;
  };
  {
    const Forbidden no_peers("cuCtxEnablePeerAccess");
    EXPECT_EQ(launches_of_a_copy_from(plain.span().data()), 4);
  }
  EXPECT_EQ(launches_of_a_copy_from(plain.span().data()), 1);
  EXPECT_EQ(launches_of_a_copy_from(piecewise.data), 4);
}

}  // namespace
}  // namespace kvlane::test
