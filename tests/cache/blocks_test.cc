// tests/python/agent/test_blocks.py checks every form and error again, against NumPy.
#include "kvlane/blocks.h"

#include <numeric>

#include "tests/support/results.h"
#include "tests/support/test_cache.h"

namespace kvlane::test {
namespace {

constexpr auto kRefused = ErrorKind::invalid_argument;

TEST(InsertBlocks, AnyLayoutIntoAnyOther) {
  for (std::uint64_t seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    CacheShape from{.blocks = between(1, 6, random),
                    .block_size = between(1, 5, random),
                    .kv_heads = between(1, 3, random),
                    .head_size = between(1, 70, random),
                    .dtype = static_cast<DType>(seed % 8)};
    CacheShape to = from;
    to.blocks += between(0, 3, random);
    from.shuffle_layout(random);
    to.shuffle_layout(random);
    TestCache src(from);
    TestCache dst(to);
    const std::int64_t count = between(0, from.blocks, random);
    const Blocks src_blocks = random_blocks(count, from.blocks, random);
    const Blocks dst_blocks = random_blocks(count, to.blocks, random);
    const TokenRange tokens{0, count * from.block_size};
    src.write(src_blocks, tokens, seed);

    must(insert_blocks_to_device(planes_of(src.layers()), planes_of(dst.layers()), src_blocks,
                                 dst_blocks));
    ASSERT_TRUE(dst.holds_only(dst_blocks, tokens, seed));
    src.poison();
    must(swap_out_blocks_to_host(planes_of(dst.layers()), planes_of(src.layers()), dst_blocks,
                                 src_blocks));
    ASSERT_TRUE(src.holds_only(src_blocks, tokens, seed));
  }
}

TEST(InsertBlocks, LargeCopiesAreSplitOverThreadsAndStreamed) {
  std::mt19937_64 random(1);
  const CacheShape shape{.blocks = 120, .block_size = 16, .kv_heads = 7, .head_size = 123};
  TestCache src(shape);
  const Blocks src_blocks = random_blocks(100, 120, random);
  const Blocks dst_blocks = random_blocks(100, 120, random);
  src.write(src_blocks, {0, 1600}, 1);
  for (const int threads : {1, 3}) {
    TestCache dst(shape);
    must(insert_blocks_to_device(planes_of(src.layers()), planes_of(dst.layers()), src_blocks,
                                 dst_blocks, {.threads = threads}));
    EXPECT_TRUE(dst.holds_only(dst_blocks, {0, 1600}, 1));
  }
}

TEST(InsertBlocks, StackedArrayMeetsTupleOnEitherAxis) {
  std::array<std::uint8_t, 12> stacked{};  // [2 members, 3, 2 blocks]
  std::iota(stacked.begin(), stacked.end(), 1);
  std::array<std::uint8_t, 6> k{};  // [2 blocks, 3]
  std::array<std::uint8_t, 6> v{};
  const TensorTuple tuple{TensorView{.data = k.data(), .shape = {2, 3}},
                          TensorView{.data = v.data(), .shape = {2, 3}}, std::nullopt};
  must(insert_blocks_to_device(TensorView{.data = stacked.data(), .shape = {2, 3, 2}}, tuple,
                               Blocks{1}, Blocks{0}, {.block_axis = {1, 0}}));
  EXPECT_EQ(k, (std::array<std::uint8_t, 6>{2, 4, 6, 0, 0, 0}));
  EXPECT_EQ(v, (std::array<std::uint8_t, 6>{8, 10, 12, 0, 0, 0}));
}

TEST(InsertBlocks, AFaultInTheLastEntryLeavesTheFirstUnwritten) {
  TestCache src({});
  TestCache dst({});
  src.write(Blocks{0, 1}, {0, 8}, 1);
  const auto copy_with = [&](auto change) {
    TensorTuple to = planes_of(dst.layers());
    TensorView last = dst.layers().back().back().array;
    change(last);
    to.back() = last;
    return insert_blocks_to_device(planes_of(src.layers()), to, Blocks{0, 1}, Blocks{2, 7});
  };
  EXPECT_TRUE(fails(copy_with([](auto& a) { a.read_only = true; }), kRefused, "entry 3: "));
  EXPECT_TRUE(fails(copy_with([](auto& a) { a.dtype = DType::float16; }), kRefused, "float16"));
  EXPECT_TRUE(fails(copy_with([](auto& a) { a.shape[3] = 4; }), kRefused, "[4, 2, 4]"));
  EXPECT_TRUE(fails(copy_with([](auto& a) { a.shape[0] = 7; }), kRefused, "7 is out of range"));
  EXPECT_TRUE(
      fails(copy_with([](auto& a) { a.device.kind = DeviceKind::cuda; }), kRefused, "cuda:0"));
  EXPECT_TRUE(dst.untouched());
}

}  // namespace
}  // namespace kvlane::test
