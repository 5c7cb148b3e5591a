// The choice of cards, on made-up sysfs trees. No card and no GPU takes part.
#include "transport/cards.h"

#include <unistd.h>

#include <fstream>

#include <fmt/format.h>
#include <gmock/gmock.h>

namespace kvlane::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class Sysfs : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  // `bridges` leads to it from its root complex.
  std::filesystem::path add_device(const std::string& bridges, const std::string& address,
                                   int node) {
    const auto place = root_ / "devices" / bridges / address;
    write(place / "numa_node", std::to_string(node));
    link(place, root_ / "bus/pci/devices" / address);
    return place;
  }

  void add_gpu(const std::string& bridges, int gpu, int node) {
    const auto place = add_device(bridges, fmt::format("0000:{:02x}:00.0", 0xA0 + gpu), node);
    write(place / "vendor", "0x10de");
    write(place / "class", "0x030200");
  }

  void add_card(const std::string& bridges, const std::string& name, int node, int gigabits = 400,
                const std::string& kind = "InfiniBand") {
    const auto card = root_ / "class/infiniband" / name;
    link(add_device(bridges, fmt::format("0000:{:02x}:00.0", ++cards_), node), card / "device");
    write(card / "ports/1/rate", fmt::format("{} Gb/sec (4X NDR)", gigabits));
    write(card / "ports/1/link_layer", kind);
    write(card / "device/local_cpulist", node == 0 ? "0-2,8" : "4");
    set_state(name, "4: ACTIVE");
  }

  void set_state(const std::string& card, const std::string& state) {
    write(root_ / "class/infiniband" / card / "ports/1/state", state);
  }

  // CUDA spells addresses in capitals.
  [[nodiscard]] transport::Cards cards_of(int gpu) const {
    return transport::sort_cards(fmt::format("0000:{:02X}:00.0", 0xA0 + gpu), root_);
  }

  void add_interface(const std::string& name, int megabits) {
    write(root_ / "class/net" / name / "speed", std::to_string(megabits));
  }

  [[nodiscard]] const std::filesystem::path& root() const { return root_; }

  static std::string behind_switch(int number) {
    return fmt::format("pci0000:{0}0/0000:{0}0:01.0/0000:{0}1:00.0", number);
  }

 private:
  static void write(const std::filesystem::path& file, const std::string& line) {
    create_directories(file.parent_path());
    std::ofstream(file) << line << '\n';
  }
  static void link(const std::filesystem::path& target, const std::filesystem::path& name) {
    create_directories(name.parent_path());
    create_directory_symlink(target, name);
  }

  std::filesystem::path root_ = fmt::format("{}kvlane-sysfs-{}", testing::TempDir(), getpid());
  int cards_ = 0;
};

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
