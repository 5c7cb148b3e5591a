// Logging to standard error, at the level that KVLANE_LOG names (default: warning). A thread of the
// log's own does the writing, so a reader that stalls can't stop anything else.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

namespace kvlane {

enum class LogLevel : std::uint8_t { debug, info, warning, error };

bool log_enabled(LogLevel level);
// Queues exactly one line, whatever `text` holds and whether or not the level is enabled. It never
// waits, so it may be called under a lock.
void queue_log_line(LogLevel level, std::string_view text);
// Gives the queued lines a moment to be written, so that they precede whatever the program does
// next. It returns at once on kvlane's own threads, and while standard error is stalled.
void flush_log();

template <class... Args>
void queue_log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
  if (log_enabled(level)) queue_log_line(level, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
  queue_log(level, format, std::forward<Args>(args)...);
  if (log_enabled(level)) flush_log();
}

// An `info` line that the default level shows too: for a rare event that an operator looks for.
void announce(std::string_view text);

// A failed pull or hold is a warning, unless the program has said that it logs those itself.
void leave_failed_pulls_to_program();
LogLevel level_of_failed_pulls();

// For a process that is about to end: waits up to two seconds, on any thread.
void drain_log();

// Writes all of `text`, however long that takes, unless the descriptor fails.
void write_all(int descriptor, std::string_view text);

std::string spdlog_version();

}  // namespace kvlane
