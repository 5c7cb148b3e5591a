// Logging to standard error, at the level that KVLANE_LOG names (default: warning).
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

namespace kvlane {

enum class LogLevel : std::uint8_t { debug, info, warning, error };

bool log_enabled(LogLevel level);
// Always writes exactly one line, whatever `text` holds.
void log_line(LogLevel level, std::string_view text);

template <class... Args>
void log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
  if (log_enabled(level)) log_line(level, fmt::format(format, std::forward<Args>(args)...));
}

std::string spdlog_version();

}  // namespace kvlane
