// The argument of the kernel kvlane_hold, which stands for an engine's long work.
#pragma once

#include <cstdint>

namespace kvlane::test {

struct Hold {
  struct Flags {
    std::uint32_t released = 0;  // The host ends the kernel.
    std::uint32_t expired = 0;   // The kernel has ended at its time limit.
  };

  Flags* flags;  // In pinned memory.
  std::uint64_t limit_ns;
};

}  // namespace kvlane::test
