// Huge pages for memory that isn't a process's own, which the kernel gives only when asked.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "kvlane/result.h"

namespace kvlane {

// Has `place` map `bytes` over room at the start of a huge page, since only then can its pages be
// mapped as such. `place` returns false and sets errno if it fails.
Result<std::byte*> map_at_huge_page(std::size_t bytes, const std::function<bool(void*)>& place);

// Takes all of that mapping's memory now.
Result<> commit_pages(std::span<std::byte> mapping);

}  // namespace kvlane
