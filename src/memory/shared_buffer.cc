#include "memory/shared_buffer.h"

#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/random.h"
#include "memory/huge_pages.h"

namespace kvlane {
namespace {

constexpr std::size_t kTokenBytes = sizeof(SharedBuffer::Address::token);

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

Result<SharedBuffer> SharedBuffer::attach(int id, std::size_t bytes, int flags) {
  const auto place = [&](void* start) { return shmat(id, start, flags | SHM_REMAP) == start; };
  KVLANE_ASSIGN(std::byte * start, map_at_huge_page(bytes + kTokenBytes, place));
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

Result<> SharedBuffer::commit() const { return commit_pages(bytes()); }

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
