// Checks on the block indices that callers pass.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "kvlane/result.h"

namespace kvlane {

enum class Access : std::uint8_t { read, write };

// `what` names an index in the error, as in "source block".
Result<> check_in_range(std::string_view what, std::span<const std::int64_t> blocks,
                        std::int64_t num_blocks);

// Two writes to one block would leave either's bytes.
Result<> check_distinct(std::string_view what, std::span<const std::int64_t> blocks);

}  // namespace kvlane
