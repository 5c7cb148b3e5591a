// Asks the kernel about memory that an array claims, where touching it could end the process.
#pragma once

#include <cstdint>

namespace kvlane::python {

struct HostMemory {
  // All of it is mapped, and both ends can be read. That rules out a file that has been cut short.
  [[nodiscard]] bool readable() const;
  // Of both ends. It changes no byte.
  [[nodiscard]] bool writable() const;

  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
};

}  // namespace kvlane::python
