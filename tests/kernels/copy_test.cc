// The kernels against slow and obvious references, on every instruction set that this CPU has.
#include "kernels/copy.h"

#include <algorithm>
#include <cstring>
#include <random>
#include <set>
#include <vector>

#include <gtest/gtest.h>

#include "tests/kernels/targets.h"
#include "tests/support/test_cache.h"

namespace kvlane::test {
namespace {

Checksum reference_checksum(std::span<const std::byte> bytes, std::uint64_t seed) {
  Checksum sum;
  for (std::size_t i = 0; i * 8 < bytes.size(); ++i) {
    std::uint64_t word = 0;
    for (std::size_t b = 0; b < 8 && i * 8 + b < bytes.size(); ++b) {
      word |= static_cast<std::uint64_t>(bytes[i * 8 + b]) << (8 * b);
    }
    const std::uint64_t x = word ^ (seed + i * 0x9E3779B97F4A7C15);
    sum.words += word;
    sum.products += (x % (1ULL << 32)) * (x / (1ULL << 32));
  }
  return sum;
}

// Random walks over random memory, with the address of each byte that they visit.
struct Scattered {
  explicit Scattered(std::mt19937_64& random) : tables(between(1, 3, random)) {
    std::int64_t used = between(0, 1, random) * between(0, 63, random);
    std::vector<std::int64_t> bases;
    for (Blocks& table : tables) {
      bases.push_back(used);
      used += add_walk(table, used, random);
    }
    memory = random_bytes(used + 128, random);
    // From a cache line, so that the non-temporal path is taken too.
    const auto shift = -reinterpret_cast<std::intptr_t>(memory.data()) & 63;
    for (std::size_t i = 0; i < walks.size(); ++i) walks[i].base = &memory[shift + bases[i]];
    for (std::int64_t& offset : offsets) offset += shift;
  }

  std::int64_t add_walk(Blocks& table, std::int64_t base, std::mt19937_64& random) {
    constexpr std::array kRuns{1, 3, 8, 63, 64, 200, 256, 1100, 4096, 9001, 18432, 66000};
    const std::int64_t run = kRuns[random() % kRuns.size()];
    const auto gap = [&] { return random() % 2 == 0 ? 0 : between(0, 1, random) * 59 + 5; };
    // Some have many blocks that are one run each.
    const bool plain = run > 4096 || (run <= 256 && random() % 2 == 0);
    const std::int64_t most_tiles = plain       ? std::min<std::int64_t>(300, 150'000 / run)
                                    : run < 100 ? 60
                                                : 5;
    const auto up_to = [&](std::int64_t most) { return plain ? 1 : between(1, most, random); };
    const Axis inner{up_to(4), run + gap()};
    const Axis outer{up_to(3), inner.count * inner.stride_bytes + gap()};
    Walk walk{.tiles_per_block = up_to(3),
              .tile_stride_bytes = outer.count * outer.stride_bytes,
              .first_tile = between(0, 3, random),
              .tiles = between(0, most_tiles, random),
              .tile = Tile::of(std::array{outer, inner, Axis{run, 1}}, 1)};
    walk.block_stride_bytes = walk.tiles_per_block * walk.tile_stride_bytes;
    const std::int64_t blocks = (walk.first_tile + walk.tiles) / walk.tiles_per_block + 1;
    table = random_blocks(blocks, blocks, random);
    walk.blocks = table.data();
    walks.push_back(walk);

    for (std::int64_t t = walk.first_tile; t < walk.first_tile + walk.tiles; ++t) {
      for (std::int64_t i = 0; i < outer.count * inner.count * run; ++i) {
        offsets.push_back(base + table[t / walk.tiles_per_block] * walk.block_stride_bytes +
                          t % walk.tiles_per_block * walk.tile_stride_bytes +
                          i / run / inner.count * outer.stride_bytes +
                          i / run % inner.count * inner.stride_bytes + i % run);
      }
    }
    return blocks * walk.block_stride_bytes;
  }

  std::vector<Blocks> tables;
  std::vector<Walk> walks;
  std::vector<std::int64_t> offsets;
  Bytes memory;
};

TEST_P(Kernels, ChecksumEqualsItsDefinition) {
  std::mt19937_64 random(1);
  const Bytes bytes = random_bytes(400, random);
  for (std::size_t length = 0; length < 390; ++length) {
    const auto part = std::span(bytes).subspan(length % 9, length);
    const std::uint64_t seed = random();
    ASSERT_EQ(checksum(part, seed), reference_checksum(part, seed)) << length;
  }
}

TEST_P(Kernels, AnyRangeOfAnyWalksIsCopiedAndSummed) {
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const Scattered src(random);
    Scattered dst(random);
    const auto total = std::min(std::ssize(src.offsets), std::ssize(dst.offsets));
    const std::int64_t offset = between(0, 1, random) * between(0, total, random);
    const std::int64_t length = total - offset - between(0, (total - offset) / 4, random);
    const Stores stores = seed % 2 == 0 ? Stores::cached : Stores::non_temporal;

    Bytes chunk(length);
    const Bytes before = dst.memory;
    Bytes after = before;
    for (std::int64_t i = 0; i < length; ++i) {
      after[dst.offsets[offset + i]] = chunk[i] = src.memory[src.offsets[offset + i]];
    }
    const Checksum sum = reference_checksum(chunk, seed);

    copy(src.walks, dst.walks, offset, length, stores);
    ASSERT_TRUE(dst.memory == after);

    Bytes gathered(length);
    ASSERT_EQ(gather(src.walks, offset, gathered, seed, stores), sum);
    ASSERT_TRUE(gathered == chunk);

    std::ranges::copy(before, dst.memory.begin());
    ASSERT_EQ(scatter(chunk, dst.walks, offset, seed, stores), sum);
    ASSERT_TRUE(dst.memory == after);
  }
}

TEST(Checksums, TellApartFlipsMovesAndSeeds) {
  std::mt19937_64 random(2);
  for (Bytes bytes : {random_bytes(1024, random), Bytes(1024)}) {
    std::set<std::pair<std::uint64_t, std::uint64_t>> seen;
    const auto is_new = [&](const Bytes& changed, std::uint64_t seed = 0x1234567887654321) {
      const Checksum sum = checksum(changed, seed);
      return seen.emplace(sum.words, sum.products).second;
    };
    ASSERT_TRUE(is_new(bytes));
    ASSERT_TRUE(is_new(bytes, 0x1234567887654322));
    // On zeros, these are also one bit moved to every other word.
    for (std::size_t bit = 0; bit < bytes.size() * 8; ++bit) {
      bytes[bit / 8] ^= std::byte(1 << bit % 8);
      ASSERT_TRUE(is_new(bytes)) << bit;
      bytes[bit / 8] ^= std::byte(1 << bit % 8);
    }
  }
}

TEST(Checksums, TellApartSwappedWords) {
  std::mt19937_64 random(3);
  Bytes bytes = random_bytes(1024, random);
  const Checksum original = checksum(bytes, 7);
  for (std::size_t a = 0; a < bytes.size(); a += 8) {
    for (std::size_t b = 0; b < a; b += 8) {
      std::swap_ranges(&bytes[a], &bytes[a] + 8, &bytes[b]);
      ASSERT_NE(checksum(bytes, 7), original);
      std::swap_ranges(&bytes[a], &bytes[a] + 8, &bytes[b]);
    }
  }
}

TEST(Tiles, MergeAxesThatContinueEachOther) {
  const Tile dense = Tile::of(std::array<Axis, 3>{{{16, 2048}, {8, 256}, {128, 2}}}, 2);
  EXPECT_EQ(dense.run_bytes, 32768);
  EXPECT_EQ(dense.depth, 0U);
  const Tile half = Tile::of(std::array<Axis, 4>{{{16, 4096}, {1, 7}, {8, 512}, {128, 2}}}, 2);
  EXPECT_EQ(half.run_bytes, 256);
  EXPECT_EQ(half.depth, 1U);
  EXPECT_EQ(half.loops[0], (Axis{128, 512}));
}

}  // namespace
}  // namespace kvlane::test
