#include "cache/plan.h"

#include <functional>

#include "cache/selection.h"
#include "kernels/copy.h"
#include "tests/support/results.h"
#include "tests/support/test_cache.h"

namespace kvlane::test {
namespace {

constexpr auto kInvalid = ErrorKind::invalid_argument;

// Every rank of one side: a random TP size, pipeline split, block size and layout.
std::vector<TestCache> random_side(CacheShape shape, std::mt19937_64& random) {
  do {
    shape.tp_size = between(1, 12, random);
  } while (shape.kv_heads % shape.tp_size != 0 && shape.tp_size % shape.kv_heads != 0);
  shape.block_size = std::array{1, 2, 4, 6, 16}[random() % 5];
  shape.blocks = 40 / shape.block_size + 2;
  shape.shuffle_layout(random);
  std::vector<TestCache> ranks;
  for (; shape.first_layer < shape.total_layers; shape.first_layer += shape.layers) {
    shape.layers = between(1, shape.total_layers - shape.first_layer, random);
    for (shape.tp_rank = 0; shape.tp_rank < shape.tp_size; ++shape.tp_rank)
      ranks.emplace_back(shape);
  }
  return ranks;
}

// In chunks of random length, as the agent would.
void execute(const LocalCache& src, const Selection& from, const LocalCache& dst,
             const Selection& to, std::mt19937_64& random) {
  std::vector<Walk> walks;
  for (std::int64_t offset = 0; offset < from.bytes();) {
    std::vector<std::byte> chunk(std::min(from.bytes() - offset, between(1, 3000, random)));
    std::int64_t start = from.walk(src, offset, std::ssize(chunk), walks);
    const Checksum sent = gather(walks, start, chunk, 1, Stores::cached);
    start = to.walk(dst, offset, std::ssize(chunk), walks);
    ASSERT_EQ(scatter(chunk, walks, start, 1, Stores::cached), sent);
    offset += std::ssize(chunk);
  }
}

TEST(Plans, AnyShapeFeedsAnyOtherWithEachByteSentOnce) {
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const CacheShape model{.planes = between(1, 3, random),
                           .kv_heads = std::array{1, 2, 4, 6}[random() % 4],
                           .head_size = between(1, 40, random),
                           .dtype = static_cast<DType>(seed % 8),
                           .total_layers = between(1, 3, random)};
    auto prefill = random_side(model, random);
    auto decode = random_side(model, random);
    TokenRange tokens{0, between(1, 40, random)};
    tokens.begin = between(0, 1, random) * between(0, tokens.end - 1, random);
    const Blocks src_blocks =
        random_blocks(prefill[0].shape().blocks, prefill[0].shape().blocks, random);
    const Blocks dst_blocks =
        random_blocks(decode[0].shape().blocks, decode[0].shape().blocks, random);
    for (TestCache& rank : prefill) rank.write(src_blocks, {0, 40}, seed);

    for (TestCache& rank : decode) {
      const auto dst = rank.local();
      std::vector<std::shared_ptr<const Plan>> owners;
      std::vector<const Plan*> plans;
      std::int64_t token_bytes = 0;
      for (TestCache& source : prefill) {
        const auto src = source.local();
        const auto plan = std::make_shared<const Plan>(must(Plan::make(src->description, *dst)));
        plans.push_back(owners.emplace_back(plan).get());
        if (plan->parts.empty()) continue;
        must(plan->check(src->description));
        token_bytes += plan->token_bytes();
        execute(
            *src, {plan, must(make_block_table(*src, src_blocks, tokens, Access::read)), tokens},
            *dst, {plan, must(make_block_table(*dst, dst_blocks, tokens, Access::write)), tokens},
            random);
      }
      must(check_coverage(dst->description, plans));
      ASSERT_TRUE(rank.holds_only(dst_blocks, tokens, seed));
      const PlaneDescription& plane = dst->description.layers[0][0];
      ASSERT_EQ(token_bytes, rank.shape().layers * model.planes * plane.heads * plane.head_bytes());
    }
  }
}

Result<Plan> plan_for(const CacheShape& from, const CacheShape& to) {
  return Plan::make(TestCache(from).local()->description, *TestCache(to).local());
}

// The bytes in a run of the first part, on prefill and on decode.
std::pair<std::int64_t, std::int64_t> run_bytes(const std::string& from, const std::string& to) {
  const auto plan = std::make_shared<const Plan>(must(plan_for({.order = from}, {.order = to})));
  const auto on = [&](const std::string& order) {
    const Selection selection{plan, std::make_shared<const Blocks>(1), {0, 4}};
    std::vector<Walk> walks;
    selection.walk(*TestCache({.order = order}).local(), 0, 1, walks);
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
    EXPECT_EQ(must(plan_for(replica, mla)).parts.size(), 2U);
    EXPECT_EQ(must(plan_for(replica, replica)).parts.size(), 8U);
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
  EXPECT_TRUE(refused({.dtype = DType::float16}, "dtype is float16 there and bfloat16 here"));

  TestCache here({});
  CacheDescription there = here.local()->description;
  there.layers[1][1].scale = 0.5F;
  EXPECT_TRUE(fails(Plan::make(there, *here.local()), ErrorKind::mismatch,
                    "layer 1: plane 1: scale is 0.5 there and 1 here"));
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

TEST(Plans, APlanThatLeavesTheCacheIsRefused) {
  const CacheDescription prefill = TestCache({}).local()->description;
  const std::vector<std::function<void(Plan&)>> changes{
      [](Plan& p) { p.tile_tokens = 0; },
      [](Plan& p) { p.tile_tokens = 3; },
      [](Plan& p) { p.parts.clear(); },
      [](Plan& p) { p.parts[0].layer = 2; },
      [](Plan& p) { p.parts[0].first_plane = 2; },
      [](Plan& p) { p.parts[1].planes = 2; },
      [](Plan& p) { p.parts[0].first_head = 1; },
      [](Plan& p) { p.parts[0].heads = INT64_MAX; },
      [](Plan& p) { p.parts[0].token_bytes *= 2; },
      [](Plan& p) { p.parts[0].order[0] = p.parts[0].order[1]; }};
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
    return make_block_table(*cache.local(), blocks, tokens, access);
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
