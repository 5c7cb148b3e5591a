#pragma once

#include <functional>
#include <string>

#include <gtest/gtest.h>

#include "core/log.h"

namespace kvlane::test {

// What kvlane logs meanwhile.
inline std::string log_of(const std::function<void()>& work) {
  testing::internal::CaptureStderr();
  work();
  flush_log();
  return testing::internal::GetCapturedStderr();
}

}  // namespace kvlane::test
