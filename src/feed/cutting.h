// Makes a cut's answer. The CPU and the GPU give the same bytes, which are those of a load.
#pragma once

#include <cstddef>

#include "device/work.h"
#include "feed/cut.h"
#include "feed/holdings.h"

namespace kvlane::feed {

Result<> cut_on_host(const Held& held, const Cut& cut, std::byte* answer);
// `answer` and `spare` are as in CutParcel::queue.
Result<> cut_on_gpu(const Held& held, const Cut& cut, Work& work, Scratch answer, Scratch spare);

// The part of the slice that the cut reads.
Array array_of(const Held& held, const Cut& cut);
// The floats of a `stored` cut.
void write_stored_scales(const Held& held, const Cut& cut, std::byte* floats);

}  // namespace kvlane::feed
