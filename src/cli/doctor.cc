// Says what is installed, then tries it.
#include <unistd.h>

#include <set>
#include <string_view>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "agent/system.h"
#include "bench/harness/process_pair.h"
#include "cli/commands.h"
#include "core/error.h"
#include "core/text.h"

namespace kvlane::cli {
namespace {

void print_row(std::string_view name, std::string_view value) {
  fmt::print("  {:<15}{}\n", name, printable(value));
}

void print_system(const SystemReport& report) {
  fmt::print("Libraries\n");
  for (const auto& [name, version, file] : report.libraries)
    print_row(name, file.empty() ? version : fmt::format("{}, from {}", version, file));
  fmt::print("Transports\n");
  for (const auto& [name, devices] : report.transports) {
    print_row(name, devices ? fmt::format("{}", fmt::join(*devices, ", "))
                            : "not usable: " + devices.error().message);
  }
  fmt::print("Devices\n");
  for (const std::string& device : report.devices) fmt::print("  {}\n", device);
  for (const auto& [name, up] : report.cards)
    fmt::print("  RDMA card {}: {}\n", printable(name), up ? "up" : "down");
  fmt::print("Limits\n");
  for (const auto& limit : report.limits) print_row(limit.name, limit.value);
}

void print_settings() {
  const char* heading = "Settings\n";
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    if (setting.starts_with("UCX_") || setting.starts_with("FI_") ||
        setting.starts_with("KVLANE_LOG=")) {
      fmt::print("{}  {}\n", std::exchange(heading, ""), printable(setting));
    }
  }
}

struct Trial {
  std::string title;
  harness::Route route;
};

std::vector<Trial> list_trials(const SystemReport& system) {
  std::vector<Trial> trials;
  for (const auto& [name, devices] : system.transports) {
    // A further library is needed only where a peer has no other.
    if (!devices && !trials.empty()) continue;
    if (trials.empty()) trials.push_back({name + ", mapped cache", {name, true, true}});
    trials.push_back({name + ", same host", {name}});
    trials.push_back({name + ", network", {name, false}});
  }
  for (const auto& [card, up] : system.cards) {
    for (const auto& [name, devices] : system.transports) {
      if (up && devices)
        trials.push_back({fmt::format("{}, {}", name, card), {name, false, false, card}});
    }
  }
  return trials;
}

}  // namespace

Result<> doctor() {
  harness::Workload workload{.tokens = 64};
  KVLANE_ASSIGN(workload.geometry, harness::Geometry::load("smollm2-135m"));
  KVLANE_ASSIGN(const auto pair, harness::ProcessPair::start(workload));
  const SystemReport system = inspect_system();
  print_system(system);
  print_settings();

  fmt::print("Hand-offs between two processes\n");
  const std::vector<Trial> trials = list_trials(system);
  std::vector<const Trial*> failures;
  std::set<std::string> working_cards;
  for (const Trial& trial : trials) {
    const auto tried = pair->hand_off({trial.route}, /*seed=*/1);
    fmt::print(
        "  {:<26}{}\n", printable(trial.title),
        printable(tried ? "works, over " + tried->transport : "FAILED: " + tried.error().message));
    if (!tried) failures.push_back(&trial);
    if (tried && !trial.route.card.empty()) working_cards.insert(trial.route.card);
  }
  // A card needs only one library.
  std::vector<std::string> failed;
  for (const Trial* trial : failures) {
    if (!working_cards.contains(trial->route.card)) failed.push_back(trial->title);
  }
  if (failed.empty()) {
    fmt::print(
        "\nVerdict: kvlane works on this host; {} hand-offs were verified. To test the link to "
        "another\nhost, use `kvlane bench --listen` there and `kvlane bench --connect` here.\n",
        trials.size() - failures.size());
    return {};
  }
  fmt::print("\nVerdict: {} of {} hand-offs failed ({}). Each row above gives the cause.\n",
             failed.size(), trials.size(), fmt::join(failed, "; "));
  return fail(ErrorKind::io, "a hand-off failed");
}

}  // namespace kvlane::cli
