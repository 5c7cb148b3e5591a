// The Python package's way to a Reader, for engines that keep their own weights.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "feed/reader.h"

namespace kvlane::feed {

// kvlane/_reading.py says what each field means.
struct BoxRead {
  std::string name;
  std::vector<std::int64_t> offset;
  TensorView out;
  std::string granularity;  // Empty: it isn't quantized.
  std::pair<std::int64_t, std::int64_t> block;
  bool power_of_two = false;
  std::optional<TensorView> scales{};
  std::optional<std::pair<std::int64_t, std::int64_t>> rows{};
  bool transposed = false;
  bool shares_scale = false;
  bool is_previous = false;
};

// All are checked before the first write, and a failure then leaves the reader open.
Result<> read_boxes(Reader& reader, std::span<const BoxRead> boxes, const After& after);

}  // namespace kvlane::feed
