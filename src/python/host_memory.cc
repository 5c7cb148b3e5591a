#include "python/host_memory.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <cerrno>

namespace kvlane::python {
namespace {

// A futex operation makes the kernel touch a word, and report a fault instead of raising a signal.
// It is asked to wake nobody.
bool faults(int operation, std::uintptr_t address, int argument) {
  const std::uintptr_t word = address / sizeof(int) * sizeof(int);
  return syscall(SYS_futex, word, operation, 0, 0, word, argument) < 0 && errno == EFAULT;
}

bool can_read(std::uintptr_t address) { return !faults(FUTEX_CMP_REQUEUE_PRIVATE, address, 0); }

bool can_write(std::uintptr_t address) {
  return !faults(FUTEX_WAKE_OP_PRIVATE, address, FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0));
}

}  // namespace

bool HostMemory::readable() const {
  if (begin == end) return true;
  const std::uintptr_t page = begin - begin % getpagesize();
  // With MS_ASYNC it does nothing but look for a hole.
  const bool hole = msync(std::bit_cast<void*>(page), end - page, MS_ASYNC) != 0 && errno == ENOMEM;
  return !hole && can_read(begin) && can_read(end - 1);
}

bool HostMemory::writable() const {
  return begin == end || (can_write(begin) && can_write(end - 1));
}

}  // namespace kvlane::python
