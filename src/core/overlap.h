#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>

#include "core/view.h"

namespace kvlane {

// Finds a view that has a byte in common with an earlier one, and returns its index. Views that
// only interleave have none. `excused` says of two indices that the pair may overlap.
std::optional<std::size_t> find_overlap(
    std::span<const View> views, const std::function<bool(std::size_t, std::size_t)>& excused = {});

}  // namespace kvlane
