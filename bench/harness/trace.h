// Request traces in Mooncake's format: one JSON object on each line.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kvlane/result.h"

namespace kvlane::harness {

struct TraceRequest {
  double seconds = 0;  // Of its arrival.
  std::int64_t tokens = 0;
  std::int64_t cached_tokens = 0;  // Its prefix that earlier requests have had.
};

// In the order of arrival.
Result<std::vector<TraceRequest>> parse_trace(std::string bytes, std::string_view name);

}  // namespace kvlane::harness
