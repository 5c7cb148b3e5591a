#include "core/log.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>

#include <spdlog/pattern_formatter.h>
#include <spdlog/version.h>

#include "core/text.h"
#include "core/thread.h"

namespace kvlane {
namespace {

// After this long without room, standard error counts as stalled.
constexpr std::chrono::milliseconds kPatience(250);
// For a burst, such as the lapse of all of an agent's leases at once.
constexpr std::size_t kMaxQueuedBytes = std::size_t{16} << 20;
constexpr std::size_t kMaxStalledBytes = std::size_t{64} << 10;

bool await_room(int descriptor, int timeout_ms) {
  pollfd room{descriptor, POLLOUT, 0};
  return poll(&room, 1, timeout_ms) != 0;
}

spdlog::level::level_enum to_spdlog(LogLevel level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level));
}

constinit std::atomic<LogLevel> failed_pulls = LogLevel::warning;
constinit std::mutex queue_mutex;

// spdlog's own queue either blocks or can't be flushed, and doesn't survive a fork. All methods
// need queue_mutex.
class Queue {
 public:
  void push(LogLevel level, std::string_view text) {
    if (bytes_ >= (stalled_ ? kMaxStalledBytes : kMaxQueuedBytes)) {
      ++dropped_;
    } else {
      report_dropped();
      append(level, text);
    }
    start_writer();
  }

  void flush(std::unique_lock<std::mutex>& lock) {
    if (stalled_ || lines_.empty()) return;
    const std::uint64_t last = written_ + lines_.size();
    if (!progressed_.wait_for(lock, kPatience, [&] { return written_ >= last || stalled_; }))
      stalled_ = true;
  }

  void drain(std::unique_lock<std::mutex>& lock) {
    start_writer();
    progressed_.wait_for(lock, std::chrono::seconds(2), [&] { return !writing_; });
  }

 private:
  struct Line {
    std::string text;
    std::uint64_t stands_for;  // One line, or those that it reports as dropped.
  };

  void append(LogLevel level, std::string_view text, std::uint64_t stands_for = 1) {
    spdlog::memory_buf_t line;
    formatter_.format({"kvlane", to_spdlog(level), text}, line);
    lines_.push_back({{line.data(), line.size()}, stands_for});
    bytes_ += line.size();
  }

  void report_dropped() {
    if (dropped_ == 0) return;
    append(LogLevel::warning,
           fmt::format("dropped {} log lines, because standard error was not being read", dropped_),
           dropped_);
    dropped_ = 0;
  }

  // The thread ends when the queue is empty. If it can't start, the next line tries again.
  void start_writer() {
    if (writing_ || lines_.empty()) return;
    auto thread = start_thread("kvlane-log", [this] { write_lines(); });
    writing_ = thread.has_value();
    if (thread) thread->detach();
  }

  void write_lines() {
    std::unique_lock lock(queue_mutex);
    while (!lines_.empty()) {
      const std::string& line = lines_.front().text;
      lock.unlock();
      if (!await_room(STDERR_FILENO, kPatience.count())) stall();
      write_all(STDERR_FILENO, line);
      lock.lock();
      bytes_ -= line.size();
      lines_.pop_front();
      ++written_;
      if (lines_.empty()) report_dropped();
      progressed_.notify_all();
    }
    writing_ = stalled_ = false;
  }

  // It keeps the oldest lines, since they tell how the trouble began.
  void stall() {
    const std::scoped_lock lock(queue_mutex);
    if (std::exchange(stalled_, true)) return;
    for (; bytes_ > kMaxStalledBytes && lines_.size() > 1; lines_.pop_back()) {
      bytes_ -= lines_.back().text.size();
      dropped_ += lines_.back().stands_for;
    }
    progressed_.notify_all();
  }

  spdlog::pattern_formatter formatter_;
  std::deque<Line> lines_;  // The first may be on its way out.
  std::size_t bytes_ = 0;
  std::uint64_t written_ = 0;
  std::uint64_t dropped_ = 0;
  bool writing_ = false;
  bool stalled_ = false;  // Until the queue is empty again.
  std::condition_variable progressed_;
};

// Never destroyed, so that an agent may still log while the process exits.
constinit Queue* current_queue = nullptr;

// A forked child has no writer, and the queued lines are the parent's to write.
[[gnu::constructor]] void watch_fork_and_exit() {
  pthread_atfork([] { queue_mutex.lock(); }, [] { queue_mutex.unlock(); },
                 [] {
                   current_queue = nullptr;
                   queue_mutex.unlock();
                 });
  std::atexit(drain_log);
}

spdlog::level::level_enum read_level() {
  const char* setting = std::getenv("KVLANE_LOG");
  if (setting == nullptr || *setting == '\0') return spdlog::level::warn;
  // spdlog reads a name that it doesn't know as "off".
  const auto level = spdlog::level::from_str(setting);
  if (level != spdlog::level::off || std::string_view(setting) == "off") return level;
  queue_log_line(
      LogLevel::warning,
      fmt::format("KVLANE_LOG is {}; use debug, info, warning, error or off", quote(setting)));
  return spdlog::level::warn;
}

}  // namespace

bool log_enabled(LogLevel level) {
  static const spdlog::level::level_enum least = read_level();
  return to_spdlog(level) >= least;
}

void queue_log_line(LogLevel level, std::string_view text) {
  const std::string line = printable(text);
  const std::scoped_lock lock(queue_mutex);
  if (current_queue == nullptr) current_queue = new Queue;
  current_queue->push(level, line);
}

void flush_log() {
  if (on_own_thread()) return;
  std::unique_lock lock(queue_mutex);
  if (current_queue != nullptr) current_queue->flush(lock);
}

void announce(std::string_view text) {
  if (!log_enabled(LogLevel::warning)) return;
  queue_log_line(LogLevel::info, text);
  flush_log();
}

void leave_failed_pulls_to_program() { failed_pulls = LogLevel::debug; }

LogLevel level_of_failed_pulls() { return failed_pulls; }

void drain_log() {
  std::unique_lock lock(queue_mutex);
  if (current_queue != nullptr) current_queue->drain(lock);
}

// Not through stdio, whose lock the program's own writes would then wait for.
void write_all(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written > 0) {
      text.remove_prefix(written);
    } else if (written < 0 && (errno == EAGAIN || errno == EINTR)) {
      await_room(descriptor, -1);
    } else {
      return;
    }
  }
}

std::string spdlog_version() {
  return fmt::format("{}.{}.{}", SPDLOG_VER_MAJOR, SPDLOG_VER_MINOR, SPDLOG_VER_PATCH);
}

}  // namespace kvlane
