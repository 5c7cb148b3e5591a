// A GPU's primary context, and its streams and events. Only this part includes it.
#pragma once

#include <array>
#include <memory>
#include <tuple>

#include "core/log.h"
#include "device/driver.h"
#include "device/gpu.h"

namespace kvlane {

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
  // The context that a Visit has made current in this thread.
  static inline thread_local CUcontext visited = nullptr;

  CUcontext outer_ = visited;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool pushed_ = false;
  bool relaxed_ = false;
};

// What all of one GPU's objects share. It is the primary context, and so PyTorch's too.
struct CudaContext {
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

inline CUdeviceptr address_of(const std::byte* data) { return reinterpret_cast<CUdeviceptr>(data); }

// With `owned`, each destroys its handle.
SharedEvent wrap_event(const CudaContext& context, CUevent event, bool owned);
std::unique_ptr<Stream> wrap_stream(const CudaContext& context, CUstream stream, bool owned);

}  // namespace kvlane
