// Allocations, reservations and copies. Under ASan, the gap after each allocation is poisoned.
#include <sys/file.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>

// Clang has it only with its sanitizers' package.
#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes)
#endif

#include "core/error.h"
#include "core/numbers.h"
#include "tests/device/stand_in/machine.h"

namespace kvlane::test::stand_in {
namespace {

constexpr std::size_t kArenaBytes = std::size_t{64} << 30;
constexpr std::size_t kPageBytes = 4096;
constexpr std::size_t kGranuleBytes = 2 << 20;
constexpr std::align_val_t kPinnedAlignment{256};

struct Physical {
  int device;
  std::size_t bytes;
};

std::map<CUdeviceptr, Range> reservations;

void* pointer_to(CUdeviceptr address) { return std::bit_cast<void*>(address); }

// New memory isn't zeroed. Only its start shows that, since most of a staging is never touched.
void soil(void* data, std::size_t bytes) {
  std::memset(data, 0xEE, std::min(bytes, std::size_t{8} << 20));
}

void map(Machine& machine, const Mapping& mapping) {
  const auto [begin, end] = mapping.mapped;
  ASAN_UNPOISON_MEMORY_REGION(pointer_to(begin), end - begin);
  machine.guard(mapping.mapped);
  machine.open_memory(true);
  soil(pointer_to(begin), end - begin);
  machine.open_memory(false);
  machine.mappings[begin] = mapping;
}

// It runs no work, so any that is still queued on that memory aborts.
CUresult unmap(Machine& machine, CUdeviceptr address, bool pinned) {
  machine.wait_for_holds();
  const auto found = machine.mappings.find(address);
  if (found == machine.mappings.end() || found->second.device.has_value() == pinned ||
      found->second.borrowed)
    return CUDA_ERROR_INVALID_VALUE;
  if (pinned) {
    operator delete(pointer_to(address), kPinnedAlignment);
    machine.mappings.erase(found);
  } else {
    // Each importer holds a shared lock, until it closes the handle or dies.
    KVLANE_ASSERT(found->second.file < 0 || flock(found->second.file, LOCK_EX | LOCK_NB) == 0);
    machine.discard(found);
  }
  return CUDA_SUCCESS;
}

// `body` runs in the stream, on memory that must be reachable both now and then.
CUresult submit_on(Machine& machine, int device, CUstream stream, std::array<CUdeviceptr, 2> places,
                   std::size_t bytes, const std::function<void()>& body) {
  const auto reachable = [=, &machine] {
    return std::ranges::all_of(places, [&](auto at) { return machine.reaches(device, at, bytes); });
  };
  if (!reachable()) return CUDA_ERROR_INVALID_VALUE;
  if (const CUresult planted = machine.plant_fault()) return planted;
  return machine.submit(stream, [=] {
    KVLANE_ASSERT(reachable());
    body();
    return true;
  });
}

template <class T>
void answer(void* place, T value) {
  std::memcpy(place, &value, sizeof value);
}

}  // namespace

std::optional<Range> Machine::take_addresses(std::size_t bytes, std::int64_t alignment) {
  if (arena.begin == 0) {
    void* all =
        mmap(nullptr, kArenaBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    KVLANE_ASSERT(all != MAP_FAILED);
    madvise(all, kArenaBytes, MADV_HUGEPAGE);
    arena.begin = arena.end = std::bit_cast<CUdeviceptr>(all);
  }
  const CUdeviceptr begin = round_up(static_cast<std::int64_t>(arena.end), alignment);
  if (bytes > kDeviceBytes || begin + bytes + 2 * kPageBytes > arena.begin + kArenaBytes) return {};
  arena.end = round_up(static_cast<std::int64_t>(begin + bytes), kPageBytes) + kPageBytes;
  ASAN_POISON_MEMORY_REGION(pointer_to(begin), arena.end - begin);
  ASAN_UNPOISON_MEMORY_REGION(pointer_to(begin), bytes);
  return Range{begin, begin + bytes};
}

void Machine::discard(std::map<CUdeviceptr, Mapping>::iterator mapping) {
  const auto [begin, end] = mapping->second.mapped;
  KVLANE_ASSERT(mmap(pointer_to(begin), end - begin, PROT_NONE,
                     MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED);
  ASAN_POISON_MEMORY_REGION(pointer_to(begin), end - begin);
  if (mapping->second.file >= 0) close(mapping->second.file);
  mappings.erase(mapping);
}

void Machine::guard(Range range) const {
  KVLANE_ASSERT(protection_key < 0 ||
                pkey_mprotect(pointer_to(range.begin), range.end - range.begin,
                              PROT_READ | PROT_WRITE, protection_key) == 0);
}

void Machine::open_memory(bool open) const {
  if (protection_key >= 0)
    return KVLANE_ASSERT(pkey_set(protection_key, open ? 0 : PKEY_DISABLE_ACCESS) == 0);
  KVLANE_ASSERT(mprotect(pointer_to(arena.begin), arena.end - arena.begin,
                         open ? PROT_READ | PROT_WRITE : PROT_NONE) == 0);
}

const Mapping* Machine::find(CUdeviceptr address) const {
  const auto next = mappings.upper_bound(address);
  if (next == mappings.begin() || address >= std::prev(next)->second.mapped.end) return nullptr;
  return &std::prev(next)->second;
}

bool Machine::reaches(int device, CUdeviceptr address, std::size_t bytes) const {
  for (CUdeviceptr at = address; at < address + bytes;) {
    const Mapping* mapping = find(at);
    if (mapping == nullptr || !mapping->accessible) return false;
    const int owner = mapping->device.value_or(device);
    if (owner != device && (mapping->piecewise || !peers.contains({device, owner}))) return false;
    at = mapping->mapped.end;
  }
  return true;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuda.h has another style
extern "C" {

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  return call(__func__, Needs::safety, [&](Machine& machine, int device) {
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    machine.wait_for_holds();
    const auto range = machine.take_addresses(bytes, kPageBytes);
    if (!range) return CUDA_ERROR_OUT_OF_MEMORY;
    map(machine, {*range, *range, device});
    *address = range->begin;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostAlloc(void** data, std::size_t bytes, unsigned /*flags*/) {
  return call(__func__, Needs::safety, [&](Machine& machine, int) {
    machine.wait_for_holds();
    *data = operator new(bytes, kPinnedAlignment, std::nothrow);
    if (*data == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
    soil(*data, bytes);
    const auto begin = std::bit_cast<CUdeviceptr>(*data);
    machine.mappings[begin] = {{begin, begin + bytes}, {begin, begin + bytes}, std::nullopt};
    return CUDA_SUCCESS;
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return call(__func__, Needs::safety,
              [&](Machine& machine, int) { return unmap(machine, address, /*pinned=*/false); });
}

CUresult cuMemFreeHost(void* data) {
  return call(__func__, Needs::safety, [&](Machine& machine, int) {
    return unmap(machine, std::bit_cast<CUdeviceptr>(data), /*pinned=*/true);
  });
}

CUresult cuMemGetAllocationGranularity(std::size_t* bytes, const CUmemAllocationProp* /*kind*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return call(__func__, Needs::init, [&](Machine&, int) {
    *bytes = kGranuleBytes;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t bytes, std::size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  return call(__func__, Needs::init, [&](Machine& machine, int) {
    const auto range = machine.take_addresses(bytes, kGranuleBytes);
    if (!range) return CUDA_ERROR_OUT_OF_MEMORY;
    reservations[range->begin] = *range;
    *address = range->begin;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                     const CUmemAllocationProp* kind, unsigned long long /*flags*/) {
  return call(__func__, Needs::init, [&](Machine&, int) {
    if (bytes % kGranuleBytes != 0) return CUDA_ERROR_INVALID_VALUE;
    *handle = std::bit_cast<CUmemGenericAllocationHandle>(new Physical{kind->location.id, bytes});
    return CUDA_SUCCESS;
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return call(__func__, Needs::init, [&](Machine&, int) {
    delete std::bit_cast<Physical*>(handle);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemMap(CUdeviceptr address, std::size_t bytes, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  return call(__func__, Needs::init, [&](Machine& machine, int) {
    const Physical& physical = *std::bit_cast<Physical*>(handle);
    const auto next = reservations.upper_bound(address);
    if (next == reservations.begin() || address + bytes > std::prev(next)->second.end ||
        address % kGranuleBytes != 0 || offset != 0 || bytes != physical.bytes ||
        machine.find(address) != nullptr)
      return CUDA_ERROR_INVALID_VALUE;
    map(machine, {{address, address + bytes},
                  std::prev(next)->second,
                  physical.device,
                  /*accessible=*/false,
                  /*piecewise=*/true});
    return CUDA_SUCCESS;
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* access,
                        std::size_t /*count*/) {
  return call(__func__, Needs::init, [&](Machine& machine, int) {
    for (CUdeviceptr at = address; at < address + bytes; at = machine.mappings[at].mapped.end) {
      if (!machine.mappings.contains(at)) return CUDA_ERROR_INVALID_VALUE;
      machine.mappings[at].accessible = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuMemUnmap(CUdeviceptr address, std::size_t /*bytes*/) {
  return call(__func__, Needs::init,
              [&](Machine& machine, int) { return unmap(machine, address, /*pinned=*/false); });
}

// For a pointer that it doesn't know, all answers are zero.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* asked, void** answers,
                                CUdeviceptr address) {
  return call(__func__, Needs::context, [&](Machine& machine, int device) {
    const Mapping* found = machine.find(address);
    const Mapping mapping = found != nullptr ? *found : Mapping{};
    const unsigned type = mapping.device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    for (unsigned i = 0; i < count; ++i) {
      void* place = answers[i];
      switch (asked[i]) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: answer(place, found != nullptr ? type : 0); break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: answer(place, mapping.device.value_or(0)); break;
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
          answer(place, machine.reaches(device, address, 1) ? address : 0);
          break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: answer(place, mapping.reserved.begin); break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
          answer(place, mapping.reserved.end - mapping.reserved.begin);
          break;
        case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: answer(place, mapping.mapped.begin); break;
        case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
          answer(place, mapping.mapped.end - mapping.mapped.begin);
          break;
        default: return CUDA_ERROR_NOT_SUPPORTED;
      }
    }
    return CUDA_SUCCESS;
  });
}

// A GPU's driver takes pageable memory too, but may then wait for the stream.
CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, std::size_t bytes, CUstream stream) {
  return call(__func__, Needs::context, [&](Machine& machine, int device) {
    return submit_on(machine, device, stream, {dst, src}, bytes,
                     [=] { std::memcpy(pointer_to(dst), pointer_to(src), bytes); });
  });
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, std::size_t bytes, CUstream stream) {
  return call(__func__, Needs::context, [&](Machine& machine, int device) {
    return submit_on(machine, device, stream, {dst, dst}, bytes,
                     [=] { std::memset(pointer_to(dst), value, bytes); });
  });
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace kvlane::test::stand_in
