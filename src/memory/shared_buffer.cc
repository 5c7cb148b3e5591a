#include "memory/shared_buffer.h"

#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/random.h"

namespace kvlane {
namespace {

constexpr std::size_t kTokenBytes = sizeof(SharedBuffer::Address::token);
constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1.

// After shmget has failed.
Error cannot_allocate(std::size_t bytes) {
  const int cause = errno;
  const std::string what = fmt::format("can't allocate {} bytes of shared memory", bytes);
  if (cause != ENOSPC && cause != EINVAL) return errno_error(what);
  const SharedBuffer::Limits limits = SharedBuffer::limits();
  if (cause == EINVAL)
    return fail(ErrorKind::unsupported, "{}: kernel.shmmax is {}", what, limits.segment_bytes);
  if (limits.used_segments >= limits.segments) {
    return fail(ErrorKind::exhausted, "{}: all {} segments of kernel.shmmni are in use", what,
                limits.segments);
  }
  return fail(ErrorKind::exhausted, "{}: {} of the {} pages of kernel.shmall are in use", what,
              limits.used_pages, limits.pages);
}

}  // namespace

SharedBuffer::Limits SharedBuffer::limits() {
  shminfo most{};
  shm_info used{};
  shmctl(0, IPC_INFO, reinterpret_cast<shmid_ds*>(&most));
  shmctl(0, SHM_INFO, reinterpret_cast<shmid_ds*>(&used));
  return {most.shmmni, static_cast<std::size_t>(used.used_ids), most.shmall, used.shm_tot,
          most.shmmax};
}

// At the start of a huge page, since only then can its pages be mapped as such.
Result<SharedBuffer> SharedBuffer::attach(int id, std::size_t bytes, int flags) {
  const std::size_t page = getpagesize();
  const std::size_t length = (bytes + kTokenBytes + page - 1) / page * page;
  void* room = mmap(nullptr, length + kHugePageBytes, PROT_NONE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) return errno_error("can't map shared memory");
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(room) % kHugePageBytes;
  std::byte* start = static_cast<std::byte*>(room) + lead;
  if (shmat(id, start, flags | SHM_REMAP) != start) {
    const Error error = errno_error("can't map shared memory");
    munmap(room, length + kHugePageBytes);
    return error;
  }
  if (lead != 0) munmap(room, lead);
  munmap(start + length, kHugePageBytes - lead);
  madvise(start, length, MADV_HUGEPAGE);  // Only a hint; it fails where there are none.
  SharedBuffer buffer;
  buffer.address_.segment = id;
  buffer.bytes_ = bytes;
  buffer.data_.reset(start);
  return buffer;
}

Result<SharedBuffer> SharedBuffer::allocate(std::size_t bytes) {
  const int id = shmget(IPC_PRIVATE, bytes + kTokenBytes, S_IRUSR | S_IWUSR | S_IRGRP);
  if (id < 0) return cannot_allocate(bytes);
  auto buffer = attach(id, bytes, 0);
  // Linux lets others attach a removed segment for as long as anyone has it.
  shmctl(id, IPC_RMID, nullptr);
  if (!buffer) return buffer;
  buffer->address_.token = secure_random() | 1;
  std::memcpy(buffer->data_.get() + bytes, &buffer->address_.token, kTokenBytes);
  return buffer;
}

Result<SharedBuffer> SharedBuffer::map(const Address& address, std::size_t bytes) {
  const Error other{ErrorKind::io,
                    "can't map shared memory: it is in another IPC namespace, or gone"};
  const int id = std::in_range<int>(address.segment) ? static_cast<int>(address.segment) : -1;
  shmid_ds status{};
  if (shmctl(id, IPC_STAT, &status) != 0 && errno == EACCES)
    return fail(ErrorKind::denied, "can't map shared memory: it is of another user and group");
  // First, since a longer segment would replace whatever lies behind the room that is made for it.
  if (status.shm_segsz != bytes + kTokenBytes) return other;
  KVLANE_ASSIGN(SharedBuffer buffer, attach(id, bytes, SHM_RDONLY));
  if (std::memcmp(buffer.data_.get() + bytes, &address.token, kTokenBytes) != 0) return other;
  buffer.address_ = address;
  return buffer;
}

Result<> SharedBuffer::commit() const {
  // The kernel collapses only ranges that have a page, and does so whatever its setting for
  // shared memory is.
  for (std::size_t at = 0; at < bytes_; at += kHugePageBytes) bytes()[at] = std::byte{};
  madvise(data_.get(), bytes_ / kHugePageBytes * kHugePageBytes, kCollapse);
  if (madvise(data_.get(), bytes_, MADV_POPULATE_WRITE) == 0 || errno == EINVAL) return {};
  return errno_error(fmt::format("can't allocate {} bytes of shared memory", bytes_));
}

void SharedBuffer::hide_from_children() const {
  madvise(data_.get(), bytes_ + kTokenBytes, MADV_DONTFORK);
}

std::size_t SharedBuffer::mappings() const {
  shmid_ds status{};
  shmctl(static_cast<int>(address_.segment), IPC_STAT, &status);
  return status.shm_nattch;
}

void SharedBuffer::Detach::operator()(std::byte* data) const { shmdt(data); }

}  // namespace kvlane
