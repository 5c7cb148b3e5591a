// A kernel is a struct of its arguments, whose call operator is one thread's work.
#pragma once

#include <variant>

#include "kernels/cuda/changes.h"
#include "kernels/cuda/move.h"
#include "kernels/cuda/weights.h"

namespace kvlane::cuda {

// entries.cu has an entry point for each, named by its index here.
using Kernel =
    std::variant<Move<false, false>, Move<true, false>, Move<false, true>, Move<true, true>, Sum,
                 Amax, FindScalings, Store, Repack, ListChanges, ApplyChanges>;

}  // namespace kvlane::cuda
