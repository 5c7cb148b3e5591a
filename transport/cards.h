// Which of a host's RDMA cards a GPU should use, by the kernel's description of its PCI tree.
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

  std::vector<std::string> nearest{};
  std::vector<std::string> others{};
};

// `gpu` is its PCI address, as "0000:3b:00.0". Only cards that are up, of the best card's kind and
// with over half of its speed, can be the nearest. GPUs that have the same nearest cards share them
// out.
Cards sort_cards(std::string_view gpu, const std::filesystem::path& sysfs = "/sys");

}  // namespace kvlane::transport
