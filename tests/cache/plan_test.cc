#include "cache/plan.h"

#include <functional>

#include "cache/selection.h"
#include "cache/supply.h"
#include "kernels/copy.h"
#include "tests/support/results.h"
#include "tests/support/test_cache.h"

namespace kvlane::test {
namespace {

constexpr auto kInvalid = ErrorKind::invalid_argument;

// Every rank of one side: a random TP size, CP size, pipeline split, block size and layout.
std::vector<TestCache> random_side(CacheShape shape, std::mt19937_64& random) {
  do {
    shape.tp_size = between(1, 12, random);
  } while (shape.kv_heads % shape.tp_size != 0 && shape.tp_size % shape.kv_heads != 0);
  shape.block_size = std::array{1, 2, 4, 6, 16}[random() % 5];
  shape.blocks = 40 / shape.block_size + 2;
  shape.shuffle_layout(random);
  if (random() % 2 == 0)
    shape.cp = {0, between(1, 4, random), std::array{1, 1, 2, 3, 4, 16}[random() % 6]};
  std::vector<TestCache> ranks;
  for (; shape.first_layer < shape.total_layers; shape.first_layer += shape.layers) {
    shape.layers = between(1, shape.total_layers - shape.first_layer, random);
    for (shape.tp_rank = 0; shape.tp_rank < shape.tp_size; ++shape.tp_rank) {
      for (shape.cp.rank = 0; shape.cp.rank < shape.cp.size; ++shape.cp.rank)
        ranks.emplace_back(shape);
    }
  }
  return ranks;
}

// By plane or by head, and equal on both sides for some heads.
struct TestScales {
  [[nodiscard]] float of(std::int64_t layer, std::int64_t plane, std::int64_t head) const {
    if (kind == 0) return 1;
    const std::int64_t place = layer + 2 * plane + (kind == 2 ? head : 0);
    return 0.3F + static_cast<float>(place % period);
  }

  [[nodiscard]] ScaleSet in(const CacheDescription& cache) const {
    Scales scales(cache.layers.size());
    for (std::int64_t layer = cache.first_layer; layer < cache.end_layer(); ++layer) {
      for (std::int64_t p = 0; const PlaneDescription& plane : cache.layer(layer)) {
        std::vector<float> values(kind == 2 ? plane.heads : 1);
        for (std::int64_t h = 0; float& value : values)
          value = of(layer, p, cache.first_head(plane) + h++);
        scales[layer - cache.first_layer].emplace_back(values);
        ++p;
      }
    }
    return must(ScaleSet::make(scales, cache));
  }

  std::int64_t kind = 0;
  std::int64_t period = 1;
};

struct End {
  std::shared_ptr<const LocalCache> cache;
  const Blocks& blocks;
  ScaleSet scales;
};

// In chunks of random length, as the agent would. Returns the bytes that were sent.
std::int64_t execute(const std::shared_ptr<const Plan>& plan, const End& src, const End& dst,
                     TokenRange tokens, std::mt19937_64& random) {
  must(plan->check(src.cache->description));
  const ScaledCache prefill{src.cache->description, src.scales};
  const ScaledCache decode{dst.cache->description, dst.scales};
  const Selection from(plan, *src.cache,
                       must(make_tables(*src.cache, src.blocks, tokens, Access::read)), tokens,
                       convert_on_prefill(*plan, prefill, scales_of(*plan, decode)));
  const Selection to(plan, *dst.cache,
                     must(make_tables(*dst.cache, dst.blocks, tokens, Access::write)), tokens,
                     must(convert_on_decode(*plan, prefill, decode)).conversion);
  for (std::int64_t offset = 0; offset < from.bytes();) {
    std::vector<std::byte> chunk(
        from.align(std::min(from.bytes(), offset + between(4, 3000, random))) - offset);
    const Checksum sent = from.gather(*src.cache, offset, chunk, 1, Stores::cached);
    EXPECT_EQ(to.scatter(*dst.cache, offset, chunk, 1), sent);
    offset += std::ssize(chunk);
  }
  return from.bytes();
}

void check_hand_off(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  CacheShape model{.planes = between(1, 3, random),
                   .kv_heads = std::array{1, 2, 4, 6}[random() % 4],
                   .head_size = between(1, 40, random),
                   .dtype = static_cast<DType>(seed % 8),
                   .total_layers = between(1, 3, random)};
  const DType from = model.dtype;
  auto prefill = random_side(model, random);
  const bool converts = from != DType::uint8 && random() % 3 != 0;
  if (converts) model.dtype = static_cast<DType>(random() % 7);
  if (random() % 3 == 0) model.window = between(1, 30, random);
  model.chunked = model.window != kMaxTokens && random() % 2 == 0;
  if (random() % 4 == 0) model.cp = prefill[0].shape().cp;
  auto decode = random_side(model, random);
  const TestScales in{converts ? between(0, 2, random) : 0, 2};
  const TestScales out{converts ? between(0, 2, random) : 0, 3};
  TokenRange tokens{0, between(1, 40, random)};
  tokens.begin = between(0, 1, random) * between(0, tokens.end - 1, random);
  const Blocks src_blocks =
      random_blocks(prefill[0].shape().blocks, prefill[0].shape().blocks, random);
  const Blocks dst_blocks =
      random_blocks(decode[0].shape().blocks, decode[0].shape().blocks, random);
  for (TestCache& rank : prefill) rank.write(src_blocks, {0, 40}, seed);

  // One element at a time. The kernels' own tests check what becomes of it.
  const auto change = [&](std::uint64_t value, std::int64_t layer, std::int64_t plane,
                          std::int64_t head) {
    const Scaling scaling{in.of(layer, plane, head), out.of(layer, plane, head)};
    if (from == model.dtype && scaling.multiplier == scaling.divisor) return value;
    std::uint64_t converted = 0;
    convert(&value, from, &converted, model.dtype, 1, scaling);
    return converted;
  };
  for (TestCache& rank : decode) {
    const End dst{rank.local(), dst_blocks, out.in(rank.local()->description)};
    std::vector<std::shared_ptr<const Plan>> owners;
    std::vector<const Plan*> plans;
    std::int64_t bytes = 0;
    for (TestCache& source : prefill) {
      const End src{source.local(), src_blocks, in.in(source.local()->description)};
      const auto plan =
          std::make_shared<const Plan>(must(Plan::make(src.cache->description, *dst.cache)));
      plans.push_back(owners.emplace_back(plan).get());
      if (!plan->portions.empty()) bytes += execute(plan, src, dst, tokens, random);
    }
    must(check_coverage(dst.cache->description, plans));
    TestCache expected(rank.shape());
    const std::int64_t first =
        model.chunked ? tokens.end / model.window * model.window : tokens.end - model.window;
    const TokenRange kept{std::max(tokens.begin, first), tokens.end};
    expected.write(dst_blocks, kept, seed, change);
    ASSERT_TRUE(rank.equals(expected));
    const std::int64_t elements = rank.shape().cp.local(kept).size() * rank.shape().layers *
                                  model.planes * dst.cache->description.layers[0][0].heads *
                                  model.head_size;
    ASSERT_EQ(bytes, elements * std::min(element_bytes(from), element_bytes(model.dtype)));
  }
}

TEST(Plans, AnyShapeFeedsAnyOtherWithEachElementSentOnce) {
  for (std::uint64_t seed = 0; seed < 500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    check_hand_off(seed);
  }
}

Result<Plan> plan_for(const CacheShape& from, const CacheShape& to) {
  return Plan::make(TestCache(from).local()->description, *TestCache(to).local());
}

// The bytes in a run of the first portion, on prefill and on decode.
std::pair<std::int64_t, std::int64_t> run_bytes(const std::string& from, const std::string& to) {
  const auto plan = std::make_shared<const Plan>(must(plan_for({.order = from}, {.order = to})));
  const auto on = [&](const std::string& order) {
    TestCache cache({.order = order});
    const Selection selection(plan, *cache.local(), std::make_shared<const Tables>(1, Blocks{0}),
                              {0, 4});
    std::vector<Walk> walks;
    selection.add_walks(*cache.local(), 0, walks);
    return walks.front().tile.run_bytes;
  };
  return {on(from), on(to)};
}

TEST(Plans, RunsAreAsLongAsBothLayoutsAllow) {
  // A head is 16 bytes, and a block of one plane 128.
  EXPECT_EQ(run_bytes("lpbthd", "lpbthd"), std::pair(128L, 128L));
  EXPECT_EQ(run_bytes("lpbhtd", "lpbhtd"), std::pair(128L, 128L));
  EXPECT_EQ(run_bytes("lbhtpd", "lbhtpd"), std::pair(256L, 256L));  // K and V side by side.
  EXPECT_EQ(run_bytes("lpbthd", "lbhtpd"), std::pair(16L, 256L));
}

TEST(Plans, DoNotDependOnThePoolSize) {
  EXPECT_EQ(TestCache({.blocks = 2}).local()->description,
            TestCache({.blocks = 5000}).local()->description);
}

TEST(Plans, ReplicasShareTheLayers) {
  for (const std::int64_t rank : {0, 1, 2, 3}) {
    const CacheShape mla{.layers = 8, .planes = 1, .kv_heads = 1};
    CacheShape replica = mla;
    replica.tp_rank = rank;
    replica.tp_size = 4;
    EXPECT_EQ(must(plan_for(replica, mla)).portions.size(), 2U);
    EXPECT_EQ(must(plan_for(replica, replica)).portions.size(), 8U);
  }
}

TEST(Plans, MismatchIsRefusedByName) {
  const auto refused = [](const CacheShape& there, const std::string& words) {
    return fails(plan_for(there, {}), ErrorKind::mismatch, words);
  };
  EXPECT_TRUE(refused({.model = "other"}, R"(model is "other" there and "test" here)"));
  EXPECT_TRUE(refused({.layers = 3}, "layers is 3 there and 2 here"));
  EXPECT_TRUE(refused({.planes = 1}, "planes is 1 there and 2 here"));
  EXPECT_TRUE(refused({.kv_heads = 4}, "KV heads is 4 there and 2 here"));
  EXPECT_TRUE(refused({.head_size = 16}, "head size is 16 there and 8 here"));
  EXPECT_TRUE(refused({.dtype = DType::uint8}, "dtype is uint8 there and bfloat16 here"));

  TestCache here({});
  CacheDescription there = here.local()->description;
  there.layers[0][0].packing = "fp8_ds_mla";
  EXPECT_TRUE(fails(Plan::make(there, *here.local()), ErrorKind::mismatch, "packing is \"fp8_ds"));
}

TEST(Plans, CoverageNamesAMissingOrDoubledHead) {
  const CacheDescription decode = TestCache({}).local()->description;
  const Plan first = must(plan_for({.tp_rank = 0, .tp_size = 2}, {}));
  const Plan second = must(plan_for({.tp_rank = 1, .tp_size = 2}, {}));
  EXPECT_TRUE(check_coverage(decode, std::array{&second, &first}));
  EXPECT_TRUE(
      fails(check_coverage(decode, std::array{&first}), kInvalid, "no ticket supplies head 1"));
  EXPECT_TRUE(
      fails(check_coverage(decode, std::array{&second}), kInvalid, "no ticket supplies head 0"));
  EXPECT_TRUE(fails(check_coverage(decode, std::array{&first, &second, &second}), kInvalid, "two"));
}

TEST(Plans, CoverageNamesAMissingShareOfTheTokens) {
  const CacheDescription decode = TestCache({}).local()->description;
  const Plan even = must(plan_for({.cp = {0, 2, 1}}, {}));
  const Plan odd = must(plan_for({.cp = {1, 2, 1}}, {}));
  const Plan other = must(plan_for({.cp = {1, 3, 1}}, {}));
  EXPECT_TRUE(check_coverage(decode, std::array{&odd, &even}));
  EXPECT_TRUE(fails(check_coverage(decode, std::array{&even}), kInvalid, "for cp_rank 1"));
  EXPECT_TRUE(fails(check_coverage(decode, std::array{&even, &other}), kInvalid, "for cp_rank 1"));
  EXPECT_TRUE(
      fails(check_coverage(decode, std::array{&even, &odd, &other}), kInvalid, "different ways"));
}

TEST(Plans, SharesMeetExactlyIfSomeTokenIsInBoth) {
  std::vector<Share> all;
  for (std::int64_t size = 1; size <= 4; ++size) {
    for (std::int64_t i = 0; i < size * 6; ++i) all.push_back({i % size, size, i / size + 1});
  }
  for (const Share& a : all) {
    for (const Share& b : all) {
      bool common = false;
      for (std::int64_t token = 0; token < a.round() * b.round(); ++token)
        common |= a.has(token) && b.has(token);
      ASSERT_EQ(a.meets(b), common);
    }
  }
}

TEST(Plans, APlanThatLeavesTheCacheIsRefused) {
  const CacheDescription prefill = TestCache({}).local()->description;
  const std::vector<std::function<void(Plan&)>> changes{
      [](Plan& p) { p.portions[0].tile_units = 0; },
      [](Plan& p) { p.portions[0].tile_units = 3; },
      [](Plan& p) { p.portions[0].unit_tokens = 2; },
      [](Plan& p) { p.portions[0].window = 0; },
      [](Plan& p) { p.portions[0].dtype = DType::float32; },
      [](Plan& p) { p.portions[0] = {.heads = 1, .dtype = DType::uint8, .unit_bytes = 8}; },
      [](Plan& p) { p.portions[0].from = {0, 2, 4}; },
      [](Plan& p) { p.portions[0].to = {0, 0, 4}; },
      [](Plan& p) { p.portions[0].to = {0, 2, 2}; },
      [](Plan& p) { p.portions.clear(); },
      [](Plan& p) { p.portions[0].layer = 2; },
      [](Plan& p) { p.portions[0].first_plane = 2; },
      [](Plan& p) { p.portions[1].planes = 2; },
      [](Plan& p) { p.portions[0].first_head = 1; },
      [](Plan& p) { p.portions[0].heads = INT64_MAX; },
      [](Plan& p) { p.portions[0].unit_bytes *= 2; },
      [](Plan& p) { p.portions[0].order[0] = p.portions[0].order[1]; }};
  for (std::size_t i = 0; i < changes.size(); ++i) {
    Plan plan = must(plan_for({}, {}));
    ASSERT_TRUE(plan.check(prefill));
    changes[i](plan);
    EXPECT_TRUE(fails(plan.check(prefill), kInvalid)) << i;
  }
}

TEST(BlockTables, OnlyTheBlocksInUseAreChecked) {
  TestCache cache({});
  const auto table = [&](const Blocks& blocks, TokenRange tokens, Access access = Access::write) {
    return make_tables(*cache.local(), blocks, tokens, access);
  };
  EXPECT_TRUE(table({-1, -1, 3, 99}, {8, 12}));
  EXPECT_TRUE(table({}, {12, 12}));
  EXPECT_TRUE(table({3, 3}, {0, 8}, Access::read));
  EXPECT_TRUE(fails(table({3, 3}, {0, 8}), kInvalid, "block 3 is repeated"));
  EXPECT_TRUE(fails(table({-1, 3}, {3, 8}), kInvalid, "block -1 is out of range"));
  EXPECT_TRUE(fails(table({0, 1}, {0, 9}), kInvalid, "9 tokens need 3 blocks of 4"));
  EXPECT_TRUE(fails(table({0}, {5, 4}), kInvalid, "skip_tokens is 5"));
  EXPECT_TRUE(fails(table({0}, {0, -1}), kInvalid, "num_tokens is -1"));
}

}  // namespace
}  // namespace kvlane::test
