#include "core/error.h"

#include <array>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "core/log.h"

namespace kvlane {
namespace {

constexpr auto kKindNames = std::to_array<std::string_view>(
    {"invalid_argument", "mismatch", "expired", "cancelled", "timed_out", "peer_lost", "corrupt",
     "denied", "exhausted", "unsupported", "io", "still_running"});
static_assert(kKindNames.size() == static_cast<std::size_t>(ErrorKind::still_running) + 1);

}  // namespace

std::string_view name(ErrorKind kind) { return kKindNames.at(static_cast<std::size_t>(kind)); }

Recovery recovery(ErrorKind kind) {
  using enum ErrorKind;
  switch (kind) {
    case invalid_argument:
    case denied:
    case unsupported: return Recovery::fix;
    case mismatch:
    case expired:
    case cancelled: return Recovery::recompute;
    case timed_out:
    case peer_lost:
    case corrupt:
    case exhausted:
    case io:
    case still_running: break;
  }
  return Recovery::retry;
}

std::string_view name(Recovery recovery) {
  return std::array{"retry", "recompute", "fix"}.at(static_cast<std::size_t>(recovery));
}

std::optional<ErrorKind> parse_error_kind(std::string_view text) {
  for (int i = 0; i < static_cast<int>(ErrorKind::still_running); ++i) {
    if (kKindNames[i] == text) return static_cast<ErrorKind>(i);
  }
  return std::nullopt;
}

Error Error::within(std::string_view context) const {
  return fail(kind, "{}: {}", context, message);
}

Error errno_error(std::string_view what) {
  const int code = errno;
  const bool at_limit = code == EMFILE || code == ENFILE || code == ENOMEM;
  return fail(at_limit ? ErrorKind::exhausted : ErrorKind::io, "{}: {}", what,
              std::generic_category().message(code));
}

Result<> check_range(std::string_view what, std::int64_t value, std::int64_t least,
                     std::int64_t most) {
  if (value >= least && value <= most) return {};
  return invalid("{} is {}; it must be from {} to {}", what, value, least, most);
}

void assertion_failed(const char* condition, const char* file, int line) {
  queue_log_line(LogLevel::error,
                 fmt::format("kvlane bug: {}:{}: {} is false", file, line, condition));
  drain_log();
  std::abort();
}

}  // namespace kvlane
