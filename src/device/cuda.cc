#include "device/cuda.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "core/log.h"
#include "device/driver.h"

// NOLINTNEXTLINE(modernize-avoid-c-arrays): bin2c defines it so
extern "C" unsigned long long kvlane_fatbin[];

namespace kvlane {
namespace {

// The context that a Visit has made current in this thread.
thread_local CUcontext visited = nullptr;

// Within a visit to the same context, it calls the driver for nothing.
class CudaVisit final : public Visit {
 public:
  CudaVisit() = default;
  CudaVisit(const CudaVisit&) = delete;
  CudaVisit& operator=(const CudaVisit&) = delete;
  // These two fail only once the driver has shut down, when there is nothing left to restore.
  ~CudaVisit() override {
    CUcontext popped = nullptr;
    if (relaxed_) std::ignore = KVLANE_CUDA(cuThreadExchangeStreamCaptureMode, &mode_);
    if (pushed_) std::ignore = KVLANE_CUDA(cuCtxPopCurrent, &popped);
    visited = outer_;
  }

  Result<> begin(CUcontext context) {
    if (visited == context) return {};
    KVLANE_TRY(KVLANE_CUDA(cuCtxPushCurrent, context));
    pushed_ = true;
    KVLANE_TRY(KVLANE_CUDA(cuThreadExchangeStreamCaptureMode, &mode_));
    relaxed_ = true;
    visited = context;
    return {};
  }

 private:
  CUcontext outer_ = visited;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool pushed_ = false;
  bool relaxed_ = false;
};

// What all of one GPU's objects share. It is the primary context, and so PyTorch's too.
struct Context {
  // Runs `calls` within a visit.
  template <class Calls>
  auto enter(Calls calls) const -> decltype(calls()) {
    CudaVisit visit;
    KVLANE_TRY(visit.begin(handle));
    return calls();
  }

  // For destructors, which have nobody to tell.
  template <class Calls>
  void clean_up(Calls calls) const {
    if (const Result<> done = enter(calls); !done) log(LogLevel::debug, "{}", done.error().message);
  }

  CUcontext handle = nullptr;
  std::array<CUfunction, std::variant_size_v<cuda::Kernel>> kernels{};
  int highest_priority = 0;
};

CUdeviceptr address_of(const std::byte* data) { return reinterpret_cast<CUdeviceptr>(data); }

// Where the mapped memory of that kind that begins at or before `at` ends; `at` if there is none.
// An allocation's range may be a reservation that is only partly mapped, as with PyTorch's
// expandable segments, and its mapping may hold other allocations too.
Result<CUdeviceptr> end_of_mapped(MemoryKind memory, int index, CUdeviceptr at) {
  std::array asked{CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                   CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                   CU_POINTER_ATTRIBUTE_RANGE_SIZE,     CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
                   CU_POINTER_ATTRIBUTE_MAPPING_SIZE};
  unsigned type = 0;
  int ordinal = -1;
  CUdeviceptr seen = 0;
  CUdeviceptr range = 0;
  std::size_t range_bytes = 0;
  CUdeviceptr mapping = 0;
  std::size_t mapping_bytes = 0;
  std::array<void*, asked.size()> answers{&type,        &ordinal, &seen,         &range,
                                          &range_bytes, &mapping, &mapping_bytes};
  KVLANE_TRY(KVLANE_CUDA(cuPointerGetAttributes, asked.size(), asked.data(), answers.data(), at));
  const bool fits = memory == MemoryKind::pinned ? type == CU_MEMORYTYPE_HOST
                                                 : type == CU_MEMORYTYPE_DEVICE && ordinal == index;
  if (!fits || seen != at) return at;
  // cuda.h doesn't say that pinned memory has a mapping.
  if (memory == MemoryKind::pinned && mapping_bytes == 0) return range + range_bytes;
  return std::min(range + range_bytes, mapping + mapping_bytes);
}

class CudaEvent final : public Event {
 public:
  CudaEvent(const Context& context, CUevent event, bool owned)
      : context_(context), event_(event), owned_(owned) {}
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override {
    if (owned_) context_.clean_up([&] { return KVLANE_CUDA(cuEventDestroy, event_); });
  }

  Result<bool> done() override {
    return context_.enter([&]() -> Result<bool> {
      const CUresult status = Driver::get()->cuEventQuery(event_);
      if (status == CUDA_ERROR_NOT_READY) return false;
      KVLANE_TRY(Driver::get()->check(status, "cuEventQuery"));
      return true;
    });
  }
  Result<> wait() override {
    return context_.enter([&] { return KVLANE_CUDA(cuEventSynchronize, event_); });
  }
  void* handle() override { return event_; }

 private:
  const Context& context_;
  CUevent event_;
  bool owned_;
};

class CudaStream final : public Stream {
 public:
  CudaStream(const Context& context, CUstream stream, bool owned)
      : context_(context), stream_(stream), owned_(owned) {}
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;
  ~CudaStream() override {
    if (owned_) context_.clean_up([&] { return KVLANE_CUDA(cuStreamDestroy, stream_); });
  }

  Result<> copy(std::byte* dst, const std::byte* src, std::size_t bytes) override {
    return context_.enter([&] {
      return KVLANE_CUDA(cuMemcpyAsync, address_of(dst), address_of(src), bytes, stream_);
    });
  }

  Result<> zero(std::byte* dst, std::size_t bytes) override {
    return context_.enter(
        [&] { return KVLANE_CUDA(cuMemsetD8Async, address_of(dst), 0, bytes, stream_); });
  }

  Result<> launch(const cuda::Kernel& kernel, std::uint32_t blocks) override {
    void* argument = std::visit(
        [](const auto& k) { return const_cast<void*>(static_cast<const void*>(&k)); }, kernel);
    return context_.enter([&] {
      return KVLANE_CUDA(cuLaunchKernel, context_.kernels[kernel.index()], blocks, 1, 1,
                         cuda::kThreads, 1, 1, 0, stream_, &argument, nullptr);
    });
  }

  Result<> wait_for(void* event) override {
    return context_.enter(
        [&] { return KVLANE_CUDA(cuStreamWaitEvent, stream_, static_cast<CUevent>(event), 0); });
  }

  Result<SharedEvent> record() override {
    return context_.enter([&]() -> Result<SharedEvent> {
      CUevent handle = nullptr;
      KVLANE_TRY(KVLANE_CUDA(cuEventCreate, &handle, CU_EVENT_DISABLE_TIMING));
      SharedEvent event = std::make_shared<CudaEvent>(context_, handle, /*owned=*/true);
      KVLANE_TRY(KVLANE_CUDA(cuEventRecord, handle, stream_));
      return event;
    });
  }

  Result<> finish() override {
    return context_.enter([&] { return KVLANE_CUDA(cuStreamSynchronize, stream_); });
  }

  void* handle() override { return stream_; }

 private:
  const Context& context_;
  CUstream stream_;
  bool owned_;
};

class CudaGpu final : public Gpu {
 public:
  using Gpu::Gpu;

  // Loading a kernel may wait for the whole GPU, so none is left for its first launch.
  Result<> start() {
    CUdevice gpu = 0;
    KVLANE_TRY(KVLANE_CUDA(cuDeviceGet, &gpu, device().index));
    KVLANE_TRY(KVLANE_CUDA(cuDevicePrimaryCtxRetain, &context_.handle, gpu));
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

  // An extent may span several allocations that lie side by side.
  Result<bool> holds(MemoryKind memory, Extent extent) override {
    return context_.enter([&]() -> Result<bool> {
      for (auto at = static_cast<CUdeviceptr>(extent.begin); std::cmp_less(at, extent.end);) {
        KVLANE_ASSIGN(const CUdeviceptr end, end_of_mapped(memory, device().index, at));
        if (end <= at) return false;
        at = end;
      }
      return true;
    });
  }

  Result<std::unique_ptr<Visit>> begin_visit() override {
    auto visit = std::make_unique<CudaVisit>();
    KVLANE_TRY(visit->begin(context_.handle));
    return visit;
  }

  Result<std::unique_ptr<Stream>> make_stream() override {
    CUstream stream = nullptr;
    KVLANE_TRY(context_.enter([&] {
      return KVLANE_CUDA(cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING,
                         context_.highest_priority);
    }));
    return std::make_unique<CudaStream>(context_, stream, /*owned=*/true);
  }

  Result<std::unique_ptr<Stream>> borrow_stream(void* handle) override {
    auto* stream = static_cast<CUstream>(handle);
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    KVLANE_TRY(context_.enter([&] { return KVLANE_CUDA(cuStreamIsCapturing, stream, &capture); }));
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
      return fail(ErrorKind::unsupported,
                  "the stream is being captured, and this can't be part of a CUDA graph");
    return std::make_unique<CudaStream>(context_, stream, /*owned=*/false);
  }

  SharedEvent borrow_event(void* handle) override {
    return std::make_shared<CudaEvent>(context_, static_cast<CUevent>(handle), /*owned=*/false);
  }

 private:
  Context context_;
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
