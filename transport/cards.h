// A host's network cards as the kernel describes them, and which of them a GPU should use.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace kvlane::transport {

// By the kernel's names, such as "mlx5_0" or "cxi0". Both are empty if no card is up, or the GPU's
// place is unknown.
struct Cards {
  // Whether a library's device, such as "mlx5_0:1", is a port of one of `others`.
  [[nodiscard]] bool passes_over(std::string_view device) const;
  // With only that one as the nearest; or with "", none at all.
  [[nodiscard]] Cards narrowed_to(const std::string& card) const;

  std::vector<std::string> nearest{};
  std::vector<std::string> others{};
};

// `gpu` is its PCI address, as "0000:3b:00.0". Only cards that are up, of the best card's kind and
// with over half of its speed, can be the nearest. GPUs that have the same nearest cards share them
// out.
Cards sort_cards(std::string_view gpu, const std::filesystem::path& sysfs = "/sys");

// A network device that links use.
struct Card {
  std::string name{};       // Empty: the library's choice.
  double gigabits = 0;      // 0 if unknown.
  std::vector<int> cpus{};  // Those near it. Empty if unknown.
};

// By a library's name for it, such as "mlx5_0:1", "rdmap0-rdm" or "eth0".
Card describe_card(const std::string& name, const std::filesystem::path& sysfs = "/sys");
// What a library will likely choose: nameless, and with the speed of the fastest RDMA card.
Card describe_fastest_card(const std::filesystem::path& sysfs = "/sys");

}  // namespace kvlane::transport
