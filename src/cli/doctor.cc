// Says what is installed, then tries it.
#include <unistd.h>

#include <string_view>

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
  for (const auto& library : report.libraries) print_row(library.name, library.version);
  fmt::print("Transports\n");
  for (const auto& [name, devices] : report.transports) {
    if (!devices) {
      print_row(name, "not usable: " + devices.error().message);
      continue;
    }
    std::string list;
    for (const std::string& device : *devices) list += (list.empty() ? "" : ", ") + device;
    print_row(name, list);
  }
  fmt::print("Devices\n");
  for (const std::string& device : report.devices) fmt::print("  {}\n", device);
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

}  // namespace

Result<> doctor() {
  harness::Workload workload{.tokens = 64};
  KVLANE_ASSIGN(workload.geometry, harness::Geometry::load("smollm2-135m"));
  KVLANE_ASSIGN(const auto pair, harness::ProcessPair::start(workload));
  const SystemReport system = inspect_system();
  print_system(system);
  print_settings();

  std::vector<std::pair<std::string, harness::Route>> trials;
  for (const auto& [name, devices] : system.transports) {
    // Another is needed only where a peer has no other.
    if (!devices && !trials.empty()) continue;
    if (trials.empty()) trials.emplace_back("mapped cache", harness::Route{name, true, true});
    trials.emplace_back("same host", harness::Route{name});
    trials.emplace_back("network", harness::Route{name, false});
  }
  fmt::print("Hand-off between two processes\n");
  bool all_work = true;
  for (const auto& [title, route] : trials) {
    const auto tried = pair->hand_off({route}, /*seed=*/1);
    print_row(title,
              tried ? "works, over " + tried->transport : "FAILED: " + tried.error().message);
    all_work = all_work && tried.has_value();
  }
  if (!all_work) return fail(ErrorKind::io, "a hand-off failed");
  return {};
}

}  // namespace kvlane::cli
