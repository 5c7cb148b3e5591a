#pragma once

#include <vector>

#include <nanobind/nanobind.h>

#include "kvlane/weights.h"
#include "python/arrays.h"

namespace kvlane::python {

// With the caller's arrays that it lives in.
struct OwningShard {
  std::vector<Array> arrays;
  Shard shard;
};

void bind_weights(nanobind::module_& module);

}  // namespace kvlane::python
