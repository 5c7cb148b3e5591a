// The process's limits. The libraries abort, or fail in ways that don't name the cause, if they
// reach one in mid set-up.
#pragma once

#include <cstddef>
#include <vector>

#include "core/system_report.h"
#include "kvlane/result.h"

namespace kvlane::transport {

// What a library pins for one link on an RDMA card, at most.
inline constexpr std::size_t kPinnedPerLink = std::size_t{4} << 20;

Result<> check_spare_descriptors();

// Whether a card may pin so many more bytes.
Result<> check_can_pin(std::size_t bytes);

std::vector<SystemReport::Limit> describe_limits(bool has_cards);

}  // namespace kvlane::transport
