#include "agent/system.h"

#include <fmt/core.h>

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

SystemReport inspect_system() {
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
  for (std::string& gpu : Gpu::describe_all()) report.devices.push_back(std::move(gpu));
  return report;
}

}  // namespace kvlane
