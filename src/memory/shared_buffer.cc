#include "memory/shared_buffer.h"

#include <sys/shm.h>
#include <sys/stat.h>

#include "core/error.h"

namespace kvlane {

Result<SharedBuffer> SharedBuffer::attach(std::int32_t id, int flags) {
  void* data = shmat(id, nullptr, flags);
  if (reinterpret_cast<std::intptr_t>(data) == -1) return errno_error("can't map shared memory");
  SharedBuffer buffer;
  buffer.id_ = id;
  buffer.data_.reset(static_cast<std::byte*>(data));
  return buffer;
}

Result<SharedBuffer> SharedBuffer::allocate(std::size_t bytes) {
  const int id = shmget(IPC_PRIVATE, bytes, S_IRUSR | S_IWUSR | S_IRGRP);
  if (id < 0) return errno_error("can't allocate shared memory");
  auto buffer = attach(id, 0);
  // Linux lets others attach a removed segment for as long as anyone has it.
  shmctl(id, IPC_RMID, nullptr);
  return buffer;
}

Result<SharedBuffer> SharedBuffer::map(std::int32_t id, std::size_t bytes) {
  KVLANE_ASSIGN(SharedBuffer buffer, attach(id, SHM_RDONLY));
  shmid_ds status{};
  if (shmctl(id, IPC_STAT, &status) != 0 || status.shm_segsz != bytes)
    return fail(ErrorKind::io, "shared memory segment {} is not of {} bytes", id, bytes);
  return buffer;
}

void SharedBuffer::Detach::operator()(std::byte* data) const { shmdt(data); }

}  // namespace kvlane
