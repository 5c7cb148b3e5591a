// Memory that isn't the driver's own allocation: another process's, or the host's once registered.
// An allocation moves into a file when it is exported, and an importer opens that through /proc.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "tests/device/stand_in/machine.h"

namespace kvlane::test::stand_in {
namespace {

struct Handle {
  pid_t process;
  int file;
  ino_t inode;
};

// An inode of 0 if it is no file.
struct stat status_of(int file) {
  struct stat status{};
  fstat(file, &status);
  return status;
}

void map_file(const Machine& machine, int file, Range range) {
  KVLANE_ASSERT(mmap(std::bit_cast<void*>(range.begin), range.end - range.begin, PROT_NONE,
                     MAP_FIXED | MAP_SHARED, file, 0) != MAP_FAILED);
  machine.guard(range);
}

CUresult move_into_file(Machine& machine, Mapping& mapping) {
  const int file = memfd_create("stand-in", MFD_CLOEXEC);
  if (file < 0) return CUDA_ERROR_OPERATING_SYSTEM;
  const auto [begin, end] = mapping.mapped;
  KVLANE_ASSERT(ftruncate(file, static_cast<off_t>(end - begin)) == 0);
  machine.open_memory(true);
  // Zeros stay holes, so that what was never touched takes no memory.
  static const std::array<std::byte, 64 << 10> zeros{};
  for (CUdeviceptr at = begin; at < end; at += zeros.size()) {
    const void* piece = std::bit_cast<void*>(at);
    const std::size_t bytes = std::min<std::size_t>(zeros.size(), end - at);
    if (std::memcmp(piece, zeros.data(), bytes) == 0) continue;
    KVLANE_ASSERT(
        std::cmp_equal(pwrite(file, piece, bytes, static_cast<off_t>(at - begin)), bytes));
  }
  machine.open_memory(false);
  map_file(machine, mapping.file = file, mapping.mapped);
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuda.h has another style
extern "C" {

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return call(__func__, Needs::context, [&](Machine& machine, int) {
    const auto found = machine.mappings.find(address);
    if (found == machine.mappings.end()) return CUDA_ERROR_INVALID_VALUE;
    Mapping& mapping = found->second;
    if (!mapping.device || mapping.piecewise || mapping.borrowed) return CUDA_ERROR_INVALID_VALUE;
    if (mapping.file < 0) {
      if (const CUresult moved = move_into_file(machine, mapping)) return moved;
    }
    const Handle made{getpid(), mapping.file, status_of(mapping.file).st_ino};
    std::memcpy(handle, &made, sizeof made);
    return CUDA_SUCCESS;
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle given, unsigned flags) {
  return call(__func__, Needs::safety, [&](Machine& machine, int device) {
    Handle handle{};
    std::memcpy(&handle, &given, sizeof handle);
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
    if (handle.process == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    for (auto& [begin, mapping] : machine.mappings) {
      if (mapping.opens == 0 || mapping.device != device ||
          status_of(mapping.file).st_ino != handle.inode)
        continue;
      ++mapping.opens;
      *address = begin;
      return CUDA_SUCCESS;
    }
    const std::string path =
        "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) return CUDA_ERROR_INVALID_HANDLE;
    const auto range = machine.take_addresses(status_of(file).st_size, getpagesize());
    if (!range || status_of(file).st_ino != handle.inode || flock(file, LOCK_SH | LOCK_NB) != 0) {
      close(file);
      return CUDA_ERROR_INVALID_HANDLE;
    }
    map_file(machine, file, *range);
    machine.mappings[*address = range->begin] = {.mapped = *range,
                                                 .reserved = *range,
                                                 .device = device,
                                                 .borrowed = true,
                                                 .file = file,
                                                 .opens = 1};
    return CUDA_SUCCESS;
  });
}

// It runs no work, so any that is still queued on that memory aborts.
CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return call(__func__, Needs::safety, [&](Machine& machine, int) {
    machine.wait_for_holds();
    const auto found = machine.mappings.find(address);
    if (found == machine.mappings.end() || found->second.opens == 0)
      return CUDA_ERROR_INVALID_VALUE;
    if (--found->second.opens == 0) machine.discard(found);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostRegister(void* data, std::size_t bytes, unsigned flags) {
  return call(__func__, Needs::safety, [&](Machine& machine, int) {
    const auto begin = std::bit_cast<CUdeviceptr>(data);
    if (machine.find(begin) != nullptr) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    const bool read_only = (flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0;
    if (madvise(data, bytes, read_only ? MADV_POPULATE_READ : MADV_POPULATE_WRITE) != 0)
      return CUDA_ERROR_INVALID_VALUE;
    const Range range{begin, begin + bytes};
    machine.mappings[begin] = {.mapped = range, .reserved = range, .device = {}, .borrowed = true};
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostUnregister(void* data) {
  return call(__func__, Needs::safety, [&](Machine& machine, int) {
    machine.wait_for_holds();
    const auto found = machine.mappings.find(std::bit_cast<CUdeviceptr>(data));
    if (found == machine.mappings.end() || found->second.device || !found->second.borrowed)
      return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    machine.mappings.erase(found);
    return CUDA_SUCCESS;
  });
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace kvlane::test::stand_in
