#include "memory/file_buffer.h"

#include <sys/mman.h>

#include "core/error.h"
#include "memory/huge_pages.h"

namespace kvlane {

Result<FileBuffer> FileBuffer::allocate(std::size_t bytes) {
  Descriptor file(memfd_create("kvlane", MFD_CLOEXEC));
  if (!file || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0)
    return errno_error(fmt::format("can't make a file of {} bytes in memory", bytes));
  const auto place = [&](void* start) {
    return mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(), 0) ==
           start;
  };
  KVLANE_ASSIGN(std::byte * data, map_at_huge_page(bytes, place));
  FileBuffer buffer(std::move(file), data, bytes);
  KVLANE_TRY(commit_pages(buffer.bytes()));
  return buffer;
}

}  // namespace kvlane
