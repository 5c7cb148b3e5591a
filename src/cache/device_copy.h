// A block copy of which at least one side is on a GPU.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/view.h"
#include "kernels/walk.h"
#include "kvlane/result.h"

namespace kvlane {

struct CopySide {
  std::vector<View> arrays;  // All on one device.
  std::vector<Walk> walks;   // One for each.
};

// Between two arrays of one GPU it only queues the copy. Otherwise it waits for it.
Result<> copy_on_gpu(const CopySide& src, const CopySide& dst, std::int64_t bytes,
                     const After& after, int threads);

// Fails if one block of an array on a GPU is too large for its kernels.
Result<> check_block_bytes(std::int64_t bytes);

}  // namespace kvlane
