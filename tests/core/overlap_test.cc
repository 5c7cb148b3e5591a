#include "core/overlap.h"

#include <array>
#include <bitset>
#include <random>

#include <gtest/gtest.h>

namespace kvlane {
namespace {

using Bytes = std::bitset<1024>;

void mark(const View& view, const std::byte* origin, Bytes& bytes) {
  if (view.axes.empty()) {
    for (std::int64_t i = 0; i < element_bytes(view.dtype); ++i) bytes.set(view.data - origin + i);
    return;
  }
  for (std::int64_t i = 0; i < view.axes[0].count; ++i) mark(view.select(0, i), origin, bytes);
}

TEST(Overlap, EqualsAListOfEveryByte) {
  std::array<std::byte, 1024> memory{};
  std::mt19937 random(1);
  const auto between = [&](int least, int most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  int overlapping = 0;
  for (int round = 0; round < 5000; ++round) {
    std::array<View, 2> views;
    std::array<Bytes, 2> bytes;
    for (std::size_t i = 0; i < views.size(); ++i) {
      views[i].data = &memory[between(480, 540)];
      views[i].dtype = between(0, 1) == 0 ? DType::uint8 : DType::float32;
      for (int axis = between(0, 3); axis > 0; --axis)
        views[i].axes.push_back({between(0, 20) == 0 ? 0 : between(1, 4), between(-40, 40)});
      mark(views[i], memory.data(), bytes[i]);
    }
    const bool shared = (bytes[0] & bytes[1]).any();
    ASSERT_EQ(find_overlap(views).has_value(), shared) << "round " << round;
    overlapping += shared ? 1 : 0;
  }
  EXPECT_GT(overlapping, 500);
}

}  // namespace
}  // namespace kvlane
