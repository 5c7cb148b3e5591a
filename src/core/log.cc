#include "core/log.h"

#include <cstdlib>
#include <memory>

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/version.h>

#include "core/text.h"

namespace kvlane {
namespace {

spdlog::logger* make_logger() {
  auto* made = new spdlog::logger("kvlane", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  made->set_level(spdlog::level::warn);
  const char* setting = std::getenv("KVLANE_LOG");
  if (setting == nullptr || *setting == '\0') return made;
  // spdlog reads a name that it doesn't know as "off".
  const auto level = spdlog::level::from_str(setting);
  if (level != spdlog::level::off || std::string_view(setting) == "off") {
    made->set_level(level);
  } else {
    made->warn("KVLANE_LOG is {}; use debug, info, warning, error or off", quote(setting));
  }
  return made;
}

// Kept out of spdlog's registry, which is the host program's, and never destroyed, so that an
// agent may still log while the process exits.
spdlog::logger& logger() {
  static spdlog::logger* const instance = make_logger();
  return *instance;
}

spdlog::level::level_enum to_spdlog(LogLevel level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level));
}

}  // namespace

bool log_enabled(LogLevel level) { return logger().should_log(to_spdlog(level)); }

void log_line(LogLevel level, std::string_view text) {
  logger().log(to_spdlog(level), "{}", printable(text));
}

std::string spdlog_version() {
  return fmt::format("{}.{}.{}", SPDLOG_VER_MAJOR, SPDLOG_VER_MINOR, SPDLOG_VER_PATCH);
}

}  // namespace kvlane
