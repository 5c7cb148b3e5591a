#include "memory/host_buffer.h"

#include <sys/mman.h>

#include "core/error.h"

namespace kvlane {

Result<HostBuffer> HostBuffer::allocate(std::size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return errno_error(fmt::format("can't allocate {} bytes", bytes));
  madvise(data, bytes, MADV_HUGEPAGE);  // Only a hint; it fails where there are none.
  return HostBuffer(static_cast<std::byte*>(data), bytes);
}

void Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

}  // namespace kvlane
