// tests/python/command/test_command.py runs the command itself.
#include "bench/harness/geometry.h"
#include "bench/harness/pool.h"
#include "tests/support/results.h"

namespace kvlane::test {
namespace {

using harness::Geometry;

TEST(Geometries, BuiltInModelsHaveTheirSizes) {
  EXPECT_EQ(Geometry::builtin_names(), "deepseek-v3, llama-3.1-8b, qwen3-32b, smollm2-135m");
  EXPECT_EQ(must(Geometry::load("deepseek-v3")).token_bytes(), 70272);
  EXPECT_EQ(must(Geometry::load("llama-3.1-8b")).token_bytes(), 131072);
  EXPECT_EQ(must(Geometry::load("qwen3-32b")).token_bytes(), 262144);
  EXPECT_EQ(must(Geometry::load("smollm2-135m")).token_bytes(), 23040);
}

TEST(Geometries, AFileSavedOnWindowsReadsTheSame) {
  const auto* text =
      "\xEF\xBB\xBFlayers = 2\r\nplanes=2\r\n\r\nkv_heads = 3 \r\nhead_size = 4\r\ndtype = 'fp8'";
  EXPECT_EQ(must(Geometry::parse(text, "f")).token_bytes(), 48);
  std::string utf16 = "\xFF\xFE";
  for (const char letter : std::string_view(text).substr(3)) utf16 += {letter, '\0'};
  EXPECT_EQ(must(Geometry::parse(utf16, "f")).token_bytes(), 48);
}

TEST(Geometries, ErrorsNameTheLineAndTheCause) {
  const auto refused = [](std::string_view text, const std::string& words) {
    return fails(Geometry::parse(text, "f"), ErrorKind::invalid_argument, words);
  };
  EXPECT_TRUE(refused("layers = 2\nheads = 3", "f, line 2: unknown key \"heads\""));
  EXPECT_TRUE(refused("layers = 2.5", "f, line 1: layers must be a whole number"));
  EXPECT_TRUE(refused("\nlayers = ", "f, line 2: "));
  EXPECT_TRUE(refused("layers = 2", "f: planes is missing"));
  EXPECT_TRUE(fails(Geometry::load("/no such model"), ErrorKind::invalid_argument, "llama-3.1-8b"));
}

// The benchmark's claim that every byte was verified rests on this.
TEST(Pools, VerificationNoticesAnyWrongByte) {
  const harness::Workload workload{{"m", 2, 1, 1, 5, DType::uint8}, 2, 4};
  harness::Pool src = must(harness::Pool::allocate(workload));
  harness::Pool dst = must(harness::Pool::allocate(workload));
  const auto from = workload.block_table(1);
  const auto to = workload.block_table(2);
  src.fill();
  dst.poison();
  EXPECT_FALSE(dst.verify(from, to));
  must(insert_blocks_to_device(src.arrays(), dst.arrays(), from, to));
  EXPECT_TRUE(dst.verify(from, to));
  EXPECT_FALSE(dst.verify(std::array{from[1], from[0]}, to));
  for (std::byte& byte : dst.bytes()) {
    byte ^= std::byte{1};
    EXPECT_TRUE(fails(dst.verify(from, to), ErrorKind::corrupt));
    byte ^= std::byte{1};
  }
}

}  // namespace
}  // namespace kvlane::test
