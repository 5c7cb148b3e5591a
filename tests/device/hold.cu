#include "tests/device/hold.h"

namespace {

__device__ std::uint64_t now_ns() {
  std::uint64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

}  // namespace

extern "C" __global__ void kvlane_hold(const kvlane::test::Hold hold) {
  volatile kvlane::test::Hold::Flags* flags = hold.flags;
  for (const std::uint64_t start = now_ns(); flags->released == 0; __nanosleep(10'000)) {
    if (now_ns() - start < hold.limit_ns) continue;
    flags->expired = 1;
    return;
  }
}
