// A made-up sysfs tree, with GPUs and network cards.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include <fmt/format.h>
#include <gtest/gtest.h>

#include "transport/cards.h"

namespace kvlane::test {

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

  // At the address that the stand-in driver gives that GPU.
  void add_gpu(const std::string& bridges, int gpu, int node) {
    const auto place = add_device(bridges, fmt::format("ffff:{:02x}:00.0", 0xA0 + gpu), node);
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
    return transport::sort_cards(fmt::format("FFFF:{:02X}:00.0", 0xA0 + gpu), root_);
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

}  // namespace kvlane::test
