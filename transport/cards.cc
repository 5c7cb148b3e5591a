#include "transport/cards.h"

#include <sys/stat.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <span>
#include <tuple>

#include "core/error.h"
#include "core/text.h"
#include "transport/transport.h"

namespace kvlane::transport {
namespace {

namespace fs = std::filesystem;

// Empty if it can't be read.
std::string first_word(const fs::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code absent;
  return {fs::directory_iterator(folder, absent), fs::directory_iterator()};
}

struct PciDevice {
  explicit PciDevice(const fs::path& link) : node(first_word(link / "numa_node")) {
    std::error_code absent;
    place = fs::canonical(link, absent);
  }

  // More is nearer: being on one NUMA node, and then the bridges that both lie behind.
  [[nodiscard]] auto nearness(const PciDevice& other) const {
    const auto parted = std::ranges::mismatch(place, other.place).in1;
    return std::pair(node == other.node, std::distance(place.begin(), parted));
  }

  fs::path place;  // Its folder lies within those of the bridges above it.
  std::string node;
};

struct PciCard {
  std::string name;
  PciDevice device;
  // Of its best port that is up. InfiniBand comes first, since beside it Ethernet is for storage.
  std::pair<bool, double> infiniband_and_gigabits;
};

std::pair<bool, double> best_port_of(const fs::path& card) {
  std::pair<bool, double> best;
  for (const fs::path& port : entries_of(card / "ports")) {
    // As "4: ACTIVE" and "400 Gb/sec (4X NDR)".
    if (first_word(port / "state") != "4:") continue;
    const double rate = std::strtod(first_word(port / "rate").c_str(), nullptr);
    best = std::max(best, {first_word(port / "link_layer") == "InfiniBand", std::max(1.0, rate)});
  }
  return best;
}

// In the order of their places. Software's cards, such as Soft-RoCE's, have no place.
std::vector<PciCard> list_cards(const fs::path& sysfs) {
  std::vector<PciCard> cards;
  for (const fs::path& card : entries_of(sysfs / "class/infiniband"))
    cards.push_back({card.filename(), PciDevice(card / "device"), best_port_of(card)});
  // Slingshot's cards don't tell their speed there.
  for (const fs::path& card : entries_of(sysfs / "class/cxi"))
    cards.push_back({card.filename(), PciDevice(card / "device"), {false, 200}});
  std::ranges::sort(cards, {},
                    [](const PciCard& card) { return std::tie(card.device.place, card.name); });
  return cards;
}

// Those that are up, of the best card's kind and with over half of its speed.
std::vector<PciCard> fast_among(std::vector<PciCard> cards) {
  if (cards.empty()) return cards;
  const auto best =
      std::ranges::max(cards, {}, &PciCard::infiniband_and_gigabits).infiniband_and_gigabits;
  std::erase_if(cards, [&](const PciCard& card) {
    return card.infiniband_and_gigabits <= std::pair(best.first, best.second / 2);
  });
  return cards;
}

Cards choose(std::span<const std::string> nearest, std::span<const PciCard> all,
             std::span<const PciCard> fast) {
  Cards cards;
  for (const PciCard& card : all) {
    const bool is_near = std::ranges::count(nearest, card.name) != 0;
    (is_near ? cards.nearest : cards.others).push_back(card.name);
    if (!is_near && std::ranges::count(fast, card.name, &PciCard::name) != 0)
      cards.spares.push_back(card.name);
  }
  return cards;
}

// Only RoCE's cards have one.
std::string interface_of(const std::string& card, const fs::path& sysfs) {
  return first_word(sysfs / "class/infiniband" / card / "ports/1/gid_attrs/ndevs/0");
}

// The kernel's name for a library's device.
std::string kernels_name(const std::string& name) {
  return name.substr(0, name.ends_with("-rdm") ? name.size() - 4 : name.find(':'));
}

// NVIDIA's display and 3D controllers, in the order of their places. Its switches are bridges.
std::vector<PciDevice> list_gpus(const fs::path& sysfs) {
  std::vector<PciDevice> gpus;
  for (const fs::path& device : entries_of(sysfs / "bus/pci/devices")) {
    if (first_word(device / "vendor") == "0x10de" &&
        first_word(device / "class").starts_with("0x03"))
      gpus.emplace_back(device);
  }
  std::ranges::sort(gpus, {}, &PciDevice::place);
  return gpus;
}

std::vector<std::string> nearest_to(const PciDevice& gpu, std::span<const PciCard> cards) {
  const auto nearness = [&](const PciCard& card) { return gpu.nearness(card.device); };
  const auto best = nearness(*std::ranges::max_element(cards, {}, nearness));
  std::vector<std::string> names;
  for (const PciCard& card : cards) {
    if (nearness(card) == best) names.push_back(card.name);
  }
  return names;
}

// From a list such as "0-15,32-47".
std::vector<int> cpus_near(const fs::path& device) {
  std::vector<int> cpus;
  std::ifstream list(device / "local_cpulist");
  for (int first = 0; list >> first; list.ignore()) {
    int last = first;
    if (list.peek() == '-') list.ignore() >> last;
    for (int cpu = first; cpu <= last; ++cpu) cpus.push_back(cpu);
  }
  return cpus;
}

}  // namespace

Card describe_card(const std::string& name, const fs::path& sysfs) {
  const std::string own = kernels_name(name);
  for (const PciCard& card : list_cards(sysfs)) {
    if (card.name == own)
      return {name, card.infiniband_and_gigabits.second, cpus_near(card.device.place), name,
              interface_of(own, sysfs)};
  }
  const fs::path interface = sysfs / "class/net" / own;
  const double megabits = std::strtod(first_word(interface / "speed").c_str(), nullptr);
  return {name, std::max(0.0, megabits / 1000), cpus_near(interface / "device"), name, own};
}

bool is_rdma_card(const std::string& name, const fs::path& sysfs) {
  std::error_code absent;
  return !name.empty() && fs::exists(sysfs / "class/infiniband" / kernels_name(name), absent);
}

CardState state_of_card(const std::string& name, const fs::path& sysfs) {
  if (name.empty()) return CardState::unknown;
  if (!is_rdma_card(name, sysfs)) {
    const std::optional<bool> up = interface_is_up(name);
    return !up ? CardState::unknown : *up ? CardState::up : CardState::down;
  }
  const std::size_t colon = name.find(':');
  const auto is_active = [&](const fs::path& port) {
    return (colon == std::string::npos || port.filename() == name.substr(colon + 1)) &&
           first_word(port / "state") == "4:";
  };
  return std::ranges::any_of(entries_of(sysfs / "class/infiniband" / kernels_name(name) / "ports"),
                             is_active)
             ? CardState::up
             : CardState::down;
}

std::string identity_of_card(const std::string& name) {
  if (!is_rdma_card(name)) return name.empty() ? "" : address_of_interface(name);
  struct stat status{};
  stat(("/sys/class/infiniband/" + kernels_name(name)).c_str(), &status);
  return fmt::format("{} {}", status.st_ino,
                     address_of_interface(interface_of(kernels_name(name), "/sys")));
}

std::vector<std::string> list_rdma_ports(const fs::path& sysfs) {
  std::vector<std::string> names;
  for (const fs::path& card : entries_of(sysfs / "class/infiniband")) {
    for (const fs::path& port : entries_of(card / "ports"))
      names.push_back(card.filename().string() + ":" + port.filename().string());
  }
  for (const fs::path& card : entries_of(sysfs / "class/cxi")) names.push_back(card.filename());
  std::ranges::sort(names);
  return names;
}

Error card_is_down(const std::string& name) {
  return fail(ErrorKind::io, "the network device {} is down", quote(name));
}

Card describe_fastest_card(const fs::path& sysfs) {
  Card fastest;
  for (const PciCard& card : list_cards(sysfs))
    fastest.gigabits = std::max(fastest.gigabits, card.infiniband_and_gigabits.second);
  return fastest;
}

Cards Cards::narrowed_to(const std::string& card) const {
  if (card.empty()) return {};
  Cards narrowed{{card}, others};
  std::erase(narrowed.others, card);
  std::ranges::remove_copy(nearest, std::back_inserter(narrowed.others), card);
  return narrowed;
}

bool Cards::passes_over(std::string_view device) const {
  return std::ranges::count(others, device.substr(0, device.find(':'))) != 0;
}

Cards sort_cards(std::string_view gpu, const fs::path& sysfs) {
  std::string address(gpu);
  for (char& c : address) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  const PciDevice own(sysfs / "bus/pci/devices" / address);
  std::vector<PciCard> all = list_cards(sysfs);
  std::erase_if(all, [](const PciCard& card) { return card.device.place.empty(); });
  const std::vector<PciCard> fast = fast_among(all);
  if (fast.empty() || own.place.empty()) return {};

  const std::vector<std::string> nearest = nearest_to(own, fast);
  std::size_t turn = 0;
  std::size_t sharers = 1;
  for (const PciDevice& other : list_gpus(sysfs)) {
    if (other.place == own.place || nearest_to(other, fast) != nearest) continue;
    ++sharers;
    if (other.place < own.place) ++turn;
  }
  const std::size_t first = turn * nearest.size() / sharers;
  const std::size_t count =
      std::clamp<std::size_t>((turn + 1) * nearest.size() / sharers - first, 1, kMaxDevices);
  return choose(std::span(nearest).subspan(first, count), all, fast);
}

Cards sort_cards_for_host(const Home& home, const fs::path& sysfs) {
  const std::vector<PciCard> all = list_cards(sysfs);
  const std::vector<PciCard> fast = fast_among(all);
  if (fast.empty()) return {};
  const auto at_home = std::ranges::find_if(fast, [&](const PciCard& card) {
    return !home.interface.empty() && interface_of(card.name, sysfs) == home.interface;
  });
  return choose({&(at_home == fast.end() ? fast.front() : *at_home).name, 1}, all, fast);
}

}  // namespace kvlane::transport
