// The process's list of the arrays that peers can map. A cache is made of any views of those,
// perhaps by way of another library, so they are found again by their addresses.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "core/view.h"
#include "memory/shared_buffer.h"

namespace kvlane {

struct Allocated {
  std::span<std::byte> bytes{};
  SharedBuffer host{};  // One of these two holds the bytes.
  std::shared_ptr<std::byte> device{};
};

// The memory from kvlane::allocate that holds all of `extent`, or null.
std::shared_ptr<const Allocated> find_allocation(const Extent& extent);

}  // namespace kvlane
