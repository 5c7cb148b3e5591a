#include "kernels/cuda/kernel.h"

using kvlane::cuda::Kernel;
using kvlane::cuda::kThreads;

// Launch bounds keep enough blocks on a multiprocessor to hide the memory's latency.
#define KVLANE_ENTRY(index, resident_blocks)                                                     \
  extern "C" __global__ void __launch_bounds__(kThreads, resident_blocks) kvlane_kernel_##index( \
      const __grid_constant__ std::variant_alternative_t<index, Kernel> kernel) {                \
    kernel({threadIdx.x, blockIdx.x, gridDim.x});                                                \
  }

KVLANE_ENTRY(0, 4)
KVLANE_ENTRY(1, 2)
KVLANE_ENTRY(2, 3)
KVLANE_ENTRY(3, 2)
KVLANE_ENTRY(4, 2)
KVLANE_ENTRY(5, 2)
KVLANE_ENTRY(6, 2)
KVLANE_ENTRY(7, 2)
KVLANE_ENTRY(8, 2)
KVLANE_ENTRY(9, 2)
KVLANE_ENTRY(10, 2)
static_assert(std::variant_size_v<Kernel> == 11);
