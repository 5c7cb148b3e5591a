#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include <gtest/gtest.h>

#include "kvlane/result.h"

namespace kvlane::test {

// In seconds, for a wait that is meant to succeed.
inline constexpr double kPatience = 60;

// The value, or else an exception, which fails the test.
template <class T>
T must(Result<T> result) {
  if (!result) throw std::runtime_error(result.error().message);
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

template <class T>
testing::AssertionResult fails(const Result<T>& result, ErrorKind kind,
                               const std::string& words = "") {
  if (result) return testing::AssertionFailure() << "it succeeded";
  const Error& error = result.error();
  const bool as_expected = error.kind == kind && error.message.find(words) != std::string::npos;
  return testing::AssertionResult(as_expected) << name(error.kind) << ": " << error.message;
}

}  // namespace kvlane::test
