#include "device/cuda.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "device/cuda_context.h"

// NOLINTNEXTLINE(modernize-avoid-c-arrays): bin2c defines it so
extern "C" unsigned long long kvlane_fatbin[];

namespace kvlane {
namespace {

// What the driver knows of an address. All is zero for one that it doesn't know.
struct Pointer {
  static Result<Pointer> at(CUdeviceptr address) {
    std::array asked{CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                     CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                     CU_POINTER_ATTRIBUTE_RANGE_SIZE,     CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
                     CU_POINTER_ATTRIBUTE_MAPPING_SIZE};
    Pointer p;
    std::array<void*, asked.size()> answers{&p.type,        &p.ordinal, &p.seen,         &p.range,
                                            &p.range_bytes, &p.mapping, &p.mapping_bytes};
    KVLANE_TRY(
        KVLANE_CUDA(cuPointerGetAttributes, asked.size(), asked.data(), answers.data(), address));
    return p;
  }

  // An allocation's range may be a reservation that is only partly mapped, as with PyTorch's
  // expandable segments, and its mapping may hold other allocations too.
  [[nodiscard]] CUdeviceptr end_of_mapped() const {
    // cuda.h doesn't say that pinned memory has a mapping.
    if (type == CU_MEMORYTYPE_HOST && mapping_bytes == 0) return range + range_bytes;
    return std::min(range + range_bytes, mapping + mapping_bytes);
  }

  unsigned type = 0;
  int ordinal = -1;
  CUdeviceptr seen = 0;  // By the current context's kernels.
  CUdeviceptr range = 0;
  std::size_t range_bytes = 0;
  CUdeviceptr mapping = 0;
  std::size_t mapping_bytes = 0;
};

class CudaGpu final : public Gpu {
 public:
  using Gpu::Gpu;

  // Loading a kernel may wait for the whole GPU, so none is left for its first launch.
  Result<> start() {
    CUdevice gpu = 0;
    KVLANE_TRY(KVLANE_CUDA(cuDeviceGet, &gpu, device().index));
    KVLANE_TRY(KVLANE_CUDA(cuDevicePrimaryCtxRetain, &context_.handle, gpu));
    int ordering = 0;
    int flushes = 0;
    KVLANE_TRY(KVLANE_CUDA(cuDeviceGetAttribute, &ordering,
                           CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, gpu));
    KVLANE_TRY(KVLANE_CUDA(cuDeviceGetAttribute, &flushes,
                           CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS, gpu));
    needs_flush_ = ordering < CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER &&
                   (flushes & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) != 0;
    return context_.enter([&]() -> Result<> {
      CUmodule module = nullptr;
      KVLANE_TRY(
          within(fmt::format("its kernels need compute capability 8.0 and a driver for CUDA {}",
                             CUDA_VERSION / 1000),
                 KVLANE_CUDA(cuModuleLoadData, &module, kvlane_fatbin)));
      for (std::size_t i = 0; i < context_.kernels.size(); ++i)
        KVLANE_TRY(KVLANE_CUDA(cuModuleGetFunction, &context_.kernels[i], module,
                               fmt::format("kvlane_kernel_{}", i).c_str()));
      return KVLANE_CUDA(cuCtxGetStreamPriorityRange, nullptr, &context_.highest_priority);
    });
  }

  Result<std::shared_ptr<std::byte>> allocate(MemoryKind memory, std::size_t bytes) override {
    const bool pinned = memory == MemoryKind::pinned;
    void* data = nullptr;
    KVLANE_TRY(within(
        fmt::format("can't allocate {} {}bytes for {}", bytes, pinned ? "pinned " : "",
                    name(device())),
        context_.enter([&] {
          return pinned ? KVLANE_CUDA(cuMemHostAlloc, &data, bytes,
                                      CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)
                        : KVLANE_CUDA(cuMemAlloc, reinterpret_cast<CUdeviceptr*>(&data), bytes);
        })));
    return std::shared_ptr<std::byte>(static_cast<std::byte*>(data),
                                      [this, pinned](std::byte* owned) {
                                        context_.clean_up([&] {
                                          return pinned ? KVLANE_CUDA(cuMemFreeHost, owned)
                                                        : KVLANE_CUDA(cuMemFree, address_of(owned));
                                        });
                                      });
  }

  Result<bool> holds(MemoryKind memory, Extent extent) override {
    return covers(extent, [&](const Pointer& pointer) {
      return memory == MemoryKind::pinned
                 ? pointer.type == CU_MEMORYTYPE_HOST
                 : pointer.type == CU_MEMORYTYPE_DEVICE && pointer.ordinal == device().index;
    });
  }

  Result<bool> reaches(Extent extent) override {
    return covers(extent, [](const Pointer& /*any*/) { return true; });
  }

  Result<> open_peer(Gpu& other) override {
    if (&other == this) return {};
    return context_.enter([&]() -> Result<> {
      const Driver& driver = *Driver::get();
      const CUresult status =
          driver.cuCtxEnablePeerAccess(static_cast<CudaGpu&>(other).context_.handle, 0);
      if (status == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) return {};
      return within(fmt::format("{} can't reach {}", name(device()), name(other.device())),
                    driver.check(status, "cuCtxEnablePeerAccess"));
    });
  }

  Result<std::shared_ptr<void>> pin(std::span<std::byte> bytes, bool read_only) override {
    const unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP |
                           (read_only ? CU_MEMHOSTREGISTER_READ_ONLY : 0);
    KVLANE_TRY(context_.enter(
        [&] { return KVLANE_CUDA(cuMemHostRegister, bytes.data(), bytes.size(), flags); }));
    std::shared_ptr<void> pinned(bytes.data(), [this](void* data) {
      context_.clean_up([&] { return KVLANE_CUDA(cuMemHostUnregister, data); });
    });
    KVLANE_ASSIGN(const bool reached, reaches(Extent::of(bytes.data(), std::ssize(bytes))));
    if (reached) return pinned;
    return fail(ErrorKind::unsupported, "{} sees pinned memory at another address", name(device()));
  }

  Result<MemoryHandle> export_memory(std::span<std::byte> bytes) override {
    return context_.enter([&]() -> Result<MemoryHandle> {
      KVLANE_ASSIGN(const Pointer pointer, Pointer::at(address_of(bytes.data())));
      const std::uint64_t offset = address_of(bytes.data()) - pointer.range;
      if (offset + bytes.size() > pointer.range_bytes)
        return fail(ErrorKind::unsupported, "an array spans several allocations");
      CUipcMemHandle handle{};
      KVLANE_TRY(
          within("CUDA has no handle for memory that is mapped piece by piece, as under PyTorch's "
                 "expandable_segments or vLLM's sleep mode, and has none for this",
                 KVLANE_CUDA(cuIpcGetMemHandle, &handle, pointer.range)));
      return MemoryHandle{{handle.reserved, sizeof handle.reserved}, offset, bytes.size()};
    });
  }

  Result<std::shared_ptr<std::byte>> import_memory(const MemoryHandle& handle) override {
    CUipcMemHandle theirs{};
    const Error malformed{ErrorKind::corrupt, "the handle doesn't fit its allocation"};
    if (handle.allocation.size() != sizeof theirs) return malformed;
    std::memcpy(&theirs, handle.allocation.data(), sizeof theirs);
    return context_.enter([&]() -> Result<std::shared_ptr<std::byte>> {
      CUdeviceptr base = 0;
      KVLANE_TRY(
          KVLANE_CUDA(cuIpcOpenMemHandle, &base, theirs, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
      const std::shared_ptr<std::byte> whole(std::bit_cast<std::byte*>(base), [this](auto* data) {
        context_.clean_up([&] { return KVLANE_CUDA(cuIpcCloseMemHandle, address_of(data)); });
      });
      KVLANE_ASSIGN(const Pointer pointer, Pointer::at(base));
      const std::uint64_t room = pointer.range + pointer.range_bytes - base;
      if (pointer.range_bytes == 0 || handle.offset > room || handle.bytes > room - handle.offset)
        return malformed;
      return std::shared_ptr<std::byte>(whole, whole.get() + handle.offset);
    });
  }

  [[nodiscard]] bool needs_flush() const override { return needs_flush_; }

  Result<> flush_card_writes() override {
    return context_.enter([] {
      return KVLANE_CUDA(cuFlushGPUDirectRDMAWrites,
                         CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                         CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
    });
  }

  Result<SharedEvent> make_event() override {
    CUevent event = nullptr;
    KVLANE_TRY(context_.enter([&] {
      return KVLANE_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC);
    }));
    return wrap_event(context_, event, /*owned=*/true);
  }

  Result<std::unique_ptr<Visit>> begin_visit() override {
    auto visit = std::make_unique<CudaVisit>();
    KVLANE_TRY(visit->begin(context_.handle));
    return visit;
  }

  Result<std::unique_ptr<Stream>> create_stream(bool urgent) override {
    CUstream stream = nullptr;
    KVLANE_TRY(context_.enter([&] {
      return KVLANE_CUDA(cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING,
                         urgent ? context_.highest_priority : 0);
    }));
    return wrap_stream(context_, stream, /*owned=*/true);
  }

  Result<std::unique_ptr<Stream>> borrow_stream(void* handle) override {
    auto* stream = static_cast<CUstream>(handle);
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    KVLANE_TRY(context_.enter([&] { return KVLANE_CUDA(cuStreamIsCapturing, stream, &capture); }));
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
      return fail(ErrorKind::unsupported,
                  "the stream is being captured, and this can't be part of a CUDA graph");
    return wrap_stream(context_, stream, /*owned=*/false);
  }

  SharedEvent borrow_event(void* handle) override {
    return wrap_event(context_, static_cast<CUevent>(handle), /*owned=*/false);
  }

 private:
  // Whether this GPU sees all of it at its own addresses. It may span several allocations.
  Result<bool> covers(Extent extent, const auto& fits) const {
    return context_.enter([&]() -> Result<bool> {
      for (auto at = static_cast<CUdeviceptr>(extent.begin); std::cmp_less(at, extent.end);) {
        KVLANE_ASSIGN(const Pointer pointer, Pointer::at(at));
        if (!fits(pointer) || pointer.seen != at || pointer.end_of_mapped() <= at) return false;
        at = pointer.end_of_mapped();
      }
      return true;
    });
  }

  CudaContext context_;
  bool needs_flush_ = false;
};

Result<int> count_gpus() {
  if (!Driver::get()) return Driver::get().error();
  int count = 0;
  KVLANE_TRY(KVLANE_CUDA(cuDeviceGetCount, &count));
  return count;
}

}  // namespace

Result<std::unique_ptr<Gpu>> open_cuda(int index) {
  KVLANE_ASSIGN(const int count, count_gpus());
  KVLANE_TRY(check_range("its index", index, 0, count - 1));
  auto gpu = std::make_unique<CudaGpu>(index);
  KVLANE_TRY(gpu->start());
  return gpu;
}

Result<std::string> cuda_pci_address(int index) {
  KVLANE_TRY(count_gpus());
  CUdevice gpu = 0;
  std::array<char, 32> address{};
  KVLANE_TRY(KVLANE_CUDA(cuDeviceGet, &gpu, index));
  KVLANE_TRY(KVLANE_CUDA(cuDeviceGetPCIBusId, address.data(), address.size() - 1, gpu));
  return address.data();
}

Result<std::vector<std::string>> describe_cuda() {
  KVLANE_ASSIGN(const int count, count_gpus());
  std::vector<std::string> lines;
  for (int index = 0; index < count; ++index) {
    CUdevice gpu = 0;
    std::array<char, 256> model{};
    std::size_t bytes = 0;
    int major = 0;
    int minor = 0;
    KVLANE_TRY(KVLANE_CUDA(cuDeviceGet, &gpu, index));
    KVLANE_TRY(KVLANE_CUDA(cuDeviceGetName, model.data(), model.size() - 1, gpu));
    KVLANE_TRY(KVLANE_CUDA(cuDeviceTotalMem, &bytes, gpu));
    KVLANE_TRY(KVLANE_CUDA(cuDeviceGetAttribute, &major,
                           CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu));
    KVLANE_TRY(KVLANE_CUDA(cuDeviceGetAttribute, &minor,
                           CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu));
    lines.push_back(fmt::format("cuda:{}: {}, {} GiB, compute capability {}.{}", index,
                                model.data(), bytes >> 30, major, minor));
  }
  return lines;
}

}  // namespace kvlane
