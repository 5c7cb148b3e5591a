// Making and passing on errors.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "kvlane/result.h"

namespace kvlane {

template <class... Args>
Error fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  return {kind, fmt::format(format, std::forward<Args>(args)...)};
}

template <class... Args>
Error invalid(fmt::format_string<Args...> format, Args&&... args) {
  return fail(ErrorKind::invalid_argument, format, std::forward<Args>(args)...);
}

// "what: <the text of errno>".
Error errno_error(std::string_view what);

// Fails unless least <= value <= most.
Result<> check_range(std::string_view what, std::int64_t value, std::int64_t least,
                     std::int64_t most);

// Only kinds that can end a request, so never still_running.
std::optional<ErrorKind> parse_error_kind(std::string_view text);

// The same result, with context before its error's message.
template <class T>
Result<T> within(std::string_view context, Result<T> result) {
  if (!result) return result.error().within(context);
  return result;
}

[[noreturn]] void assertion_failed(const char* condition, const char* file, int line);

}  // namespace kvlane

// For our own bugs only; bad input is an Error.
#define KVLANE_ASSERT(condition) \
  ((condition) ? void() : ::kvlane::assertion_failed(#condition, __FILE__, __LINE__))

// Returns the error of a failed Result from the calling function.
#define KVLANE_TRY(expression)                             \
  do {                                                     \
    if (auto kvlane_tried = (expression); !kvlane_tried) { \
      return std::move(kvlane_tried.error());              \
    }                                                      \
  } while (false)

// Likewise, or else moves its value into `target`, which may be a declaration.
#define KVLANE_ASSIGN(target, expression) \
  KVLANE_ASSIGN_VIA(KVLANE_JOIN(kvlane_result_, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declarations
#define KVLANE_ASSIGN_VIA(result, target, expression) \
  auto result = (expression);                         \
  if (!result) return std::move(result.error());      \
  target = std::move(*result)
// NOLINTEND(bugprone-macro-parentheses)
#define KVLANE_JOIN(a, b) KVLANE_JOIN_EXPANDED(a, b)
#define KVLANE_JOIN_EXPANDED(a, b) a##b
