// The choice of cards, on made-up sysfs trees. No card and no GPU takes part.
#include "transport/cards.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/sysfs.h"

namespace kvlane::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

TEST_F(Sysfs, ACardHasItsSpeedAndItsCoresUnderAnyLibrarysName) {
  add_card(behind_switch(0), "mlx5_0", 0, 200);
  add_card(behind_switch(1), "rdmap1", 1, 100);
  add_interface("eth0", 25000);
  add_interface("down0", -1);
  const auto facts = [&](const std::string& name) {
    const transport::Card card = transport::describe_card(name, root());
    return std::pair(card.gigabits, card.cpus);
  };
  EXPECT_EQ(facts("mlx5_0:1"), std::pair(200.0, std::vector{0, 1, 2, 8}));
  EXPECT_EQ(facts("rdmap1-rdm"), std::pair(100.0, std::vector{4}));
  EXPECT_EQ(facts("eth0"), std::pair(25.0, std::vector<int>()));
  EXPECT_EQ(facts("down0"), facts("absent"));
  EXPECT_EQ(transport::describe_fastest_card(root()).gigabits, 200);
}

TEST_F(Sysfs, EachOfEightGpusTakesTheCardBehindItsOwnSwitch) {
  for (int i = 0; i < 8; ++i) {
    add_gpu(behind_switch(i), i, i / 4);
    add_card(behind_switch(i), fmt::format("mlx5_{}", 7 - i), i / 4);
  }
  add_card(behind_switch(2), "storage", 0, 200);
  for (int i = 0; i < 8; ++i) {
    EXPECT_THAT(cards_of(i).nearest, ElementsAre(fmt::format("mlx5_{}", 7 - i)));
    EXPECT_EQ(cards_of(i).others.size(), 8);
  }
  EXPECT_TRUE(cards_of(0).passes_over("mlx5_0:1"));
  EXPECT_FALSE(cards_of(0).passes_over("mlx5_7:1"));
  EXPECT_FALSE(cards_of(0).passes_over("eth0"));

  set_state("mlx5_2", "1: DOWN");  // GPU 5 then stays on its own NUMA node.
  EXPECT_THAT(cards_of(5).nearest, ElementsAre("mlx5_3", "mlx5_1", "mlx5_0"));
  EXPECT_THAT(cards_of(4).nearest, ElementsAre("mlx5_3"));
}

TEST_F(Sysfs, EachOfEightGpusTakesFourOfThirtyTwoCards) {
  for (int i = 0; i < 8; ++i) add_gpu(behind_switch(i / 2), i, i / 4);
  for (int i = 0; i < 32; ++i)
    add_card(behind_switch(i / 8), fmt::format("rdmap{}", i), i / 16, 100);
  for (int i = 0; i < 8; ++i) {
    const auto card = [&](int j) { return fmt::format("rdmap{}", 4 * i + j); };
    EXPECT_THAT(cards_of(i).nearest, ElementsAre(card(0), card(1), card(2), card(3)));
  }
}

TEST_F(Sysfs, GpusOfAFlatTreeShareTheCardsOut) {
  for (int i = 0; i < 4; ++i) add_gpu("pci0000:00", i, -1);
  add_card("pci0000:00", "storage", -1, 400, "Ethernet");
  for (int i = 0; i < 2; ++i) add_card("pci0000:00", fmt::format("mlx5_{}", i), -1);
  for (int i = 0; i < 4; ++i)
    EXPECT_THAT(cards_of(i).nearest, ElementsAre(fmt::format("mlx5_{}", i / 2)));
}

TEST_F(Sysfs, OneGpuTakesNoMoreCardsThanALinkHas) {
  add_gpu("pci0000:00", 0, 0);
  for (int i = 0; i < 32; ++i) add_card("pci0000:00", fmt::format("rdmap{}", i), 0);
  EXPECT_EQ(cards_of(0).nearest.size(), 16);
}

TEST_F(Sysfs, WithoutACardThatIsUpOrAKnownGpuThereIsNoChoice) {
  EXPECT_THAT(cards_of(0).nearest, IsEmpty());
  add_gpu("pci0000:00", 0, 0);
  add_card("pci0000:00", "mlx5_0", 0);
  EXPECT_THAT(cards_of(1).nearest, IsEmpty());
  set_state("mlx5_0", "1: DOWN");
  EXPECT_THAT(cards_of(0).nearest, IsEmpty());
  EXPECT_THAT(cards_of(0).others, IsEmpty());
}

}  // namespace
}  // namespace kvlane::test
