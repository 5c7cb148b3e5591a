// The GPU's kernels against the CPU's, bit for bit.
#include <numeric>

#include "agent/channel/copier.h"
#include "cache/conversion.h"
#include "core/error.h"
#include "kernels/copy.h"
#include "tests/device/rig.h"

namespace kvlane::test {
namespace {

void run(const cuda::Moves& moves) {
  const auto stream = must(gpu().make_stream());
  Work work(gpu(), *stream);
  must(work.run(moves));
  must(work.wait());
}

TEST(Kernels, DivisorsDivide) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 20000; ++i) {
    const auto divisor =
        static_cast<std::uint32_t>(std::max<std::uint64_t>(1, random() >> (33 + random() % 31)));
    const std::uint32_t top = 0x7FFFFFFF / divisor * divisor;
    for (const std::uint32_t number : {0U, divisor - 1, divisor, top - 1, top, 0x7FFFFFFFU})
      ASSERT_EQ(cuda::Divisor(divisor).divide(number), number / divisor)
          << number << " " << divisor;
  }
}

// Every 8-bit and 16-bit code. For float32, every upper half, with ties and their neighbours below.
Bytes all_codes(DType dtype) {
  const std::int64_t bytes = element_bytes(dtype);
  Bytes all;
  for (std::uint32_t high = 0; high < (bytes == 1 ? 256U : 65536U); ++high) {
    for (const std::uint32_t low : {0U, 1U, 0x0FFFU, 0x1000U, 0x3000U, 0x8000U, 0xFFFFU}) {
      const std::uint32_t code = bytes == 4 ? high << 16 | low : high;
      all.insert(all.end(), reinterpret_cast<const std::byte*>(&code),
                 reinterpret_cast<const std::byte*>(&code) + bytes);
      if (bytes != 4) break;
    }
  }
  return all;
}

TEST(Kernels, EveryCodeIsConvertedAsOnTheCpu) {
  for (int pair = 0; pair < 49; ++pair) {
    const auto from = static_cast<DType>(pair / 7);
    const auto to = static_cast<DType>(pair % 7);
    const Bytes codes = all_codes(from);
    const std::int64_t count = std::ssize(codes) / element_bytes(from);
    for (std::size_t shift = 0;
         const Scaling scaling : {Scaling{}, {0.37F, 1}, {1, 0.0123F}, {3e-30F, 7e9F}, {3, 3}}) {
      SCOPED_TRACE(fmt::format("{} to {} by {}/{}", name(from), name(to), scaling.multiplier,
                               scaling.divisor));
      const DeviceBytes src(codes, shift == 1 ? 1 : 0);
      Bytes expected(count * element_bytes(to));
      const DeviceBytes dst(expected, shift++ == 2 ? 3 : 0);
      const ScalingPattern pattern{{&scaling, 1}};
      recode(Direction::gather, Walk::flat(codes), 0, count, expected.data(), from, to, pattern);
      cuda::Moves moves;
      moves.recode({Walk::flat(src.span()), 0, from}, {Walk::flat(dst.span()), 0, to}, count,
                   pattern);
      run(moves);
      const Bytes got = dst.read();
      ASSERT_TRUE(got == expected)
          << "at element "
          << (std::ranges::mismatch(got, expected).in1 - got.begin()) / element_bytes(to);
    }
  }
}

TEST(Kernels, TheChecksumOfAnyLengthIsTheCpus) {
  std::mt19937_64 random(2);
  const auto stream = must(gpu().make_stream());
  for (std::int64_t i = 0; i < 80; ++i) {
    const Bytes bytes = random_bytes(i < 70 ? i : between(1, 600'000, random), random);
    const DeviceBytes data(bytes);
    const DeviceBytes tally{Bytes(sizeof(cuda::Tally))};
    const DeviceBytes total{Bytes(sizeof(Checksum))};
    const std::uint64_t seed = random();
    Work work(gpu(), *stream);
    must(work.launch(
        cuda::Sum{{data.span().data(), seed, reinterpret_cast<cuda::Tally*>(tally.span().data()),
                   reinterpret_cast<Checksum*>(total.span().data())},
                  std::ssize(bytes)}));
    must(work.wait());
    const Checksum expected = checksum(bytes, seed);
    ASSERT_TRUE(std::ranges::equal(total.read(), std::as_bytes(std::span(&expected, 1))))
        << bytes.size();
  }
}

std::shared_ptr<LocalCache> describe(const std::vector<Layer>& layers, const TestCache& cache,
                                     const Scales& scales) {
  CacheOptions options = cache.options();
  options.scales = scales;
  return std::make_shared<LocalCache>(must(LocalCache::create(layers, options)));
}

Scales random_scales(const CacheShape& shape, std::mt19937_64& random) {
  Scales scales(random() % 3 == 0 ? 0 : shape.layers);
  for (auto& layer : scales) {
    while (std::ssize(layer) < shape.planes) {
      std::vector<float> values(random() % 2 == 0 ? 1 : shape.kv_heads / shape.tp_size);
      std::ranges::generate(values, [&] { return std::array{1.0F, 0.03F, 1.7F}.at(random() % 3); });
      layer.emplace_back(values);
    }
  }
  return scales;
}

// The agent's own copier, with this thread as its lane. It is slow to make, so one serves any
// cache.
class LaneCopier {
 public:
  LaneCopier() {
    cache_.gpu = &gpu();
    copier_ = must(make_gpu_copier(cache_, *lane_));
  }

  Checksum run(const LocalCache& cache, const protocol::Permit& permit, Copy copy) {
    std::optional<Checksum> sum;
    cache_ = cache;
    copy.permit = &permit;
    copier_->start(copy, [&](const Result<Checksum>& done) { sum = must(Result<Checksum>(done)); });
    while (!sum) lane_->progress(/*may_sleep=*/true);
    return *sum;
  }

 private:
  LocalCache cache_;
  std::unique_ptr<transport::Loop> lane_ = must(transport::Loop::create());
  std::shared_ptr<Copier> copier_;
};

TEST(Kernels, AnyPlanIsExecutedAsOnTheCpuInChunksOfAnyLengthOrInOneCopy) {
  using Kind = protocol::Permit::Kind;
  LaneCopier copier;
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const CacheShape source = random_shape(random);
    CacheShape target = random_shape(random);
    target.layers = source.layers;
    target.planes = source.planes;
    target.kv_heads = source.kv_heads;
    target.head_size = source.head_size;
    target.tp_size = between(1, 2, random);
    target.tp_rank = between(0, target.tp_size - 1, random);
    if (seed % 4 == 1) target.cp = {between(0, 1, random), 2, between(1, 5, random)};
    if (seed % 3 == 0) target.dtype = source.dtype;
    PlacedCache src(source, Place::device, seed % 5 != 0);
    PlacedCache dst(target, Place::device, seed % 7 != 0);
    PlacedCache direct(target, Place::device, seed % 11 != 0);
    TestCache expected(target);
    const Scales src_scales = seed % 6 == 0 ? Scales() : random_scales(source, random);
    const Scales dst_scales = seed % 6 == 0 ? Scales() : random_scales(target, random);
    const auto prefill = describe(src.layers(), src.host, src_scales);
    const auto decode = describe(dst.layers(), dst.host, dst_scales);

    const std::int64_t end =
        between(1, 12 * std::min(source.block_size, target.block_size), random);
    const TokenRange tokens{between(0, end - 1, random), end};
    const Blocks from = random_blocks(12, 12, random);
    const Blocks to = random_blocks(12, 12, random);
    src.host.write(from, {0, end}, seed);
    src.upload();
    const auto plan = std::make_shared<const Plan>(must(Plan::make(prefill->description, *decode)));
    const ScaledCache sender{prefill->description, *prefill->scales->get()};
    const ScaledCache receiver{decode->description, *decode->scales->get()};
    const auto out = std::make_shared<const Selection>(
        plan, *prefill, must(make_tables(*prefill, from, tokens, Access::read)), tokens,
        convert_on_prefill(*plan, sender, scales_of(*plan, receiver)));
    const auto in = std::make_shared<const Selection>(
        plan, *decode, must(make_tables(*decode, to, tokens, Access::write)), tokens,
        must(convert_on_decode(*plan, sender, receiver)).conversion);
    const auto reader = describe(direct.layers(), direct.host, dst_scales);

    for (std::int64_t offset = 0, next = 0; offset < out->bytes(); offset = next) {
      next =
          out->align(std::min(out->bytes(), offset + (seed % 2 == 0 ? 64 * between(1, 400, random)
                                                                    : between(4, 20000, random))));
      Bytes wire(next - offset);
      const DeviceBytes chunk(wire);
      const Checksum sum = out->gather(*src.host.local(), offset, wire, seed, Stores::cached);
      in->scatter(*expected.local(), offset, wire, 0);
      const protocol::ChunkRange range{.offset = offset, .bytes = next - offset};
      ASSERT_EQ(
          copier.run(*prefill, {Kind::gather, 1, {}, range, out},
                     {.chunk = chunk.span(), .memory = transport::Memory::device, .seed = seed}),
          sum);
      ASSERT_TRUE(chunk.read() == wire) << offset;
      ASSERT_EQ(copier.run(*decode, {Kind::insert, 1, {}, range, in},
                           {.chunk = chunk.span(), .seed = seed}),
                sum);
      copier.run(*reader, {Kind::read, 1, {}, range, in, out}, {.source = prefill.get()});
    }
    ASSERT_TRUE(dst.download().equals(expected));
    ASSERT_TRUE(direct.download().equals(expected));
  }
}

// A block of one word makes a block table as long as the payload, and too long for one launch.
TEST(KernelsOnTheStandIn, AChunkTakesOneLaunchUnlessItsUnitsAreNarrowOrItsTableIsLong) {
  NEED_STAND_IN();
  for (const auto& [head_size, blocks, launches] :
       {std::tuple{128, 1000, 1}, {4, 1000, 1}, {3, 1000, 2}, {4, 200'000, 4}, {3, 200'000, 5}}) {
    PlacedCache src({.layers = 1,
                     .planes = 1,
                     .blocks = blocks,
                     .block_size = 1,
                     .kv_heads = 1,
                     .head_size = head_size});
    std::mt19937_64 random(1);
    const Blocks table = random_blocks(blocks, blocks, random);
    src.host.write(table, {0, blocks}, 1);
    src.upload();
    const auto cache = describe(src.layers(), src.host, {});
    const auto out = std::make_shared<const Selection>(
        std::make_shared<const Plan>(must(Plan::make(cache->description, *cache))), *cache,
        std::make_shared<const Tables>(Tables{table}), TokenRange{0, blocks});
    Bytes wire(out->bytes());
    const DeviceBytes chunk(wire);
    const CallCount count("cuLaunchKernel");
    EXPECT_EQ(LaneCopier().run(
                  *cache, {protocol::Permit::Kind::gather, 1, {}, {.bytes = out->bytes()}, out},
                  {.chunk = chunk.span(), .seed = 7}),
              out->gather(*src.host.local(), 0, wire, 7, Stores::cached));
    EXPECT_EQ(count.since(), launches) << head_size << " " << blocks;
    EXPECT_TRUE(chunk.read() == wire);
  }
}

TEST(Kernels, AccessesAreAsWideAsAlignmentAllows) {
  alignas(16) std::array<std::byte, 256> memory{};
  for (const auto& [shift, width] : {std::pair(0, 16U), {16, 16}, {8, 8}, {4, 4}, {6, 2}, {3, 1}}) {
    const Walk walk = Walk::flat(std::span(memory).subspan(shift, 64));
    cuda::Moves moves;
    moves.copy_dense(Direction::gather, {&walk, 1}, 0, std::span(memory).last(64));
    std::vector<cuda::Job> table(moves.table_bytes() / sizeof(cuda::Job) + 1);
    moves.write_table(reinterpret_cast<std::byte*>(table.data()), memory.data());
    EXPECT_EQ(table[0].width, width);
  }
}

TEST(Overlap, StepsFinishInOrderAndAFailureLeavesNoWorkBehind) {
  const DeviceBytes array(Bytes(5, std::byte{1}));
  const auto even = must(gpu().make_stream());
  const auto odd = must(gpu().make_stream());
  std::vector<std::int64_t> finished;
  const auto begin = [&](Work& work, std::int64_t step) -> Result<FinishStep> {
    KVLANE_TRY(work.zero(&array.span()[step], 1));
    return FinishStep([&finished, step] {
      finished.push_back(step);
      return check_range("the step", step, 0, 0);
    });
  };
  EXPECT_FALSE(overlap(gpu(), std::array{even.get(), odd.get()}, 5, begin));
  EXPECT_EQ(finished, (std::vector<std::int64_t>{0, 1}));
  // The third was queued when the second failed.
  Bytes expected(3);
  expected.resize(5, std::byte{1});
  EXPECT_EQ(array.read(), expected);
}

}  // namespace
}  // namespace kvlane::test
