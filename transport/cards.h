// A host's network cards as the kernel describes them, and which of them an agent should use.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvlane/result.h"
#include "transport/interfaces.h"

namespace kvlane::transport {

// By the kernel's names, such as "mlx5_0" or "cxi0". All are empty if no card is up, or the GPU's
// place is unknown.
struct Cards {
  // Whether a library's device, such as "mlx5_0:1", is a port of one of `others`.
  [[nodiscard]] bool passes_over(std::string_view device) const;
  // With only that one as the nearest; or with "", none at all.
  [[nodiscard]] Cards narrowed_to(const std::string& card) const;

  std::vector<std::string> nearest{};
  std::vector<std::string> others{};
  std::vector<std::string> spares{};  // Those of `others` that may stand in for one that is down.
};

// `gpu` is its PCI address, as "0000:3b:00.0". Only cards that are up, of the best card's kind and
// with over half of its speed, can be the nearest. GPUs that have the same nearest cards share them
// out.
Cards sort_cards(std::string_view gpu, const std::filesystem::path& sysfs = "/sys");

// For a cache in host memory: of the cards that could be a GPU's nearest, the one that carries
// `home`, or else the first. So all ranks on all hosts take cards that can reach each other.
Cards sort_cards_for_host(const Home& home, const std::filesystem::path& sysfs = "/sys");

// A network device that links use.
struct Card {
  std::string name{};       // Empty: the library's choice.
  double gigabits = 0;      // 0 if unknown.
  std::vector<int> cpus{};  // Those near it. Empty if unknown.
  std::string device{};     // Whose state is the card's. Empty if there is none to watch.
  std::string interface{};  // That lies on it, if one does.
  std::optional<std::size_t> most_links{};  // If it has room for only few, as EFA has.
};

// By a library's name for it, such as "mlx5_0:1", "rdmap0-rdm" or "eth0".
Card describe_card(const std::string& name, const std::filesystem::path& sysfs = "/sys");
enum class CardState : std::uint8_t { unknown, up, down };
// By the same names. The kernel knows nothing of some libraries' devices.
CardState state_of_card(const std::string& name, const std::filesystem::path& sysfs = "/sys");
[[nodiscard]] bool is_rdma_card(const std::string& name,
                                const std::filesystem::path& sysfs = "/sys");
// It changes when the card is made anew, or gets another address.
std::string identity_of_card(const std::string& name);
// Each port of each RDMA card, as "mlx5_0:1", and Slingshot's cards.
std::vector<std::string> list_rdma_ports(const std::filesystem::path& sysfs = "/sys");
// Its kind lets a request be tried again.
Error card_is_down(const std::string& name);

// What a library will likely choose: nameless, and with the speed of the fastest RDMA card.
Card describe_fastest_card(const std::filesystem::path& sysfs = "/sys");

}  // namespace kvlane::transport
