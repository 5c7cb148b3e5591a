#include "kernels/marlin.h"

#include <array>
#include <random>
#include <vector>

#include <gtest/gtest.h>

namespace kvlane::test {
namespace {

// The kernels map elements to bytes. This goes the other way, as the GPU's threads do.
TEST(Marlin, EachByteHoldsTheElementThatTheKernelExpects) {
  constexpr int kRows = 100;
  constexpr int kColumns = 41;
  constexpr int kPaddedRows = 128;
  std::mt19937 random(1);
  std::vector<std::byte> plain(std::size_t{kRows} * kColumns);
  for (std::byte& byte : plain) byte = static_cast<std::byte>(random());
  std::vector<std::byte> packed(std::size_t{kPaddedRows} * 48);
  marlin::pack(&plain[std::size_t{37} * kColumns], kColumns, {37, 63, kColumns, kPaddedRows},
               packed.data());
  marlin::pack(plain.data(), kColumns, {0, 37, kColumns, kPaddedRows}, packed.data());

  for (int at = 0; at < std::ssize(packed); ++at) {
    const int tile = at / 1024;
    const int o = at % 1024;
    const int column = tile / 2 * 16 + 2 * (o >> 5 & 3) + std::array{0, 8, 1, 9}[o & 3];
    const int row = tile % 2 * 64 + 16 * (o >> 3 & 3) + 8 * (o >> 2 & 1) + (o >> 7);
    const bool padding = row >= kRows || column >= kColumns;
    ASSERT_EQ(packed[at], padding ? std::byte{} : plain[row * kColumns + column]) << at;
  }
  std::vector<std::byte> unpacked(plain.size());
  marlin::unpack(packed.data(), {0, kRows, kColumns, kPaddedRows}, unpacked.data());
  EXPECT_EQ(unpacked, plain);
}

TEST(Marlin, ScalesArePermutedInRuns) {
  for (int i = 0; i < 8; ++i) {
    for (int j = 0; j < 8; ++j) {
      EXPECT_EQ(marlin::group_index(64 + i + 8 * j), 64 + 8 * i + j);
      if (i >= 4) continue;
      EXPECT_EQ(marlin::channel_index(32 + 2 * i + 8 * (j / 2) + j % 2), 32 + 8 * i + j);
    }
  }
}

}  // namespace
}  // namespace kvlane::test
