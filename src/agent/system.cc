#include "agent/system.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "agent/control_channel.h"
#include "core/log.h"
#include "core/thread.h"
#include "device/gpu.h"
#include "kernels/copy.h"
#include "kvlane/version.h"
#include "protocol/message.h"
#include "protocol/secret.h"
#include "transport/transport.h"

namespace kvlane {

std::string_view version() { return KVLANE_VERSION; }

transport::Cards cards_of_gpu(int index, const std::filesystem::path& sysfs) {
  const Result<std::string> address = Gpu::pci_address(index);
  return address ? transport::sort_cards(*address, sysfs) : transport::Cards();
}

SystemReport inspect_system(const std::filesystem::path& sysfs) {
  SystemReport report;
  report.libraries = {
      {"kvlane", fmt::format("{}, wire version {}", version(), protocol::kWireVersion)},
      {"highway", highway_version()},
      {"boost", boost_version()},
      {"openssl", protocol::openssl_version()},
      {"spdlog", spdlog_version()},
      {"nlohmann-json", protocol::json_version()}};
  transport::describe(report);
  report.devices = {fmt::format("cpu: {} cores, {}", available_cores(), simd_target())};
  for (int index = 0; std::string & gpu : Gpu::describe_all()) {
    if (const auto cards = cards_of_gpu(index++, sysfs).nearest; !cards.empty())
      gpu += fmt::format("; nearest cards: {}", fmt::join(cards, ", "));
    report.devices.push_back(std::move(gpu));
  }
  return report;
}

}  // namespace kvlane
