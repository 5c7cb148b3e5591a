#include "memory/huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "core/error.h"

namespace kvlane {
namespace {

constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1.

}  // namespace

Result<std::byte*> map_at_huge_page(std::size_t bytes, const std::function<bool(void*)>& place) {
  const std::size_t page = getpagesize();
  const std::size_t length = (bytes + page - 1) / page * page;
  void* room = mmap(nullptr, length + kHugePageBytes, PROT_NONE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) return errno_error("can't map shared memory");
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(room) % kHugePageBytes;
  std::byte* start = static_cast<std::byte*>(room) + lead;
  if (!place(start)) {
    const Error error = errno_error("can't map shared memory");
    munmap(room, length + kHugePageBytes);
    return error;
  }
  if (lead != 0) munmap(room, lead);
  munmap(start + length, kHugePageBytes - lead);
  madvise(start, length, MADV_HUGEPAGE);  // Only a hint; it fails where there are none.
  return start;
}

Result<> commit_pages(std::span<std::byte> mapping) {
  // The kernel collapses only ranges that have a page, and does so whatever its setting for
  // shared memory is.
  for (std::size_t at = 0; at < mapping.size(); at += kHugePageBytes) mapping[at] = std::byte{};
  madvise(mapping.data(), mapping.size() / kHugePageBytes * kHugePageBytes, kCollapse);
  if (madvise(mapping.data(), mapping.size(), MADV_POPULATE_WRITE) == 0 || errno == EINVAL)
    return {};
  return errno_error(fmt::format("can't allocate {} bytes of shared memory", mapping.size()));
}

}  // namespace kvlane
