// The functions of CUDA's driver, which is loaded on first use.
#pragma once

#include <cuda.h>

#include "core/error.h"
#include "kvlane/result.h"

// cuda.h renames many of them by macro, to the revision that it declares.
// clang-format off
#define KVLANE_DRIVER_FUNCTIONS(F)                                                                \
  F(cuCtxGetStreamPriorityRange) F(cuCtxPopCurrent) F(cuCtxPushCurrent) F(cuDeviceGet)            \
  F(cuDeviceGetAttribute) F(cuDeviceGetCount) F(cuDeviceGetName) F(cuDevicePrimaryCtxRetain)      \
  F(cuDeviceTotalMem) F(cuEventCreate) F(cuEventDestroy) F(cuEventQuery) F(cuEventRecord)         \
  F(cuEventSynchronize) F(cuGetErrorString) F(cuInit) F(cuLaunchKernel) F(cuMemAlloc)             \
  F(cuMemFree) F(cuMemFreeHost) F(cuMemHostAlloc) F(cuMemcpyAsync) F(cuMemsetD8Async)             \
  F(cuModuleGetFunction) F(cuModuleLoadData) F(cuPointerGetAttributes)                            \
  F(cuStreamCreateWithPriority) F(cuStreamDestroy) F(cuStreamIsCapturing) F(cuStreamSynchronize)  \
  F(cuStreamWaitEvent) F(cuThreadExchangeStreamCaptureMode) F(cuDeviceGetPCIBusId)                \
  F(cuCtxEnablePeerAccess) F(cuFlushGPUDirectRDMAWrites) F(cuIpcCloseMemHandle)                   \
  F(cuIpcGetMemHandle) F(cuIpcOpenMemHandle) F(cuMemHostRegister) F(cuMemHostUnregister)
// clang-format on

namespace kvlane {

struct Driver {
  // Loaded and initialized, with at least one GPU.
  static const Result<Driver>& get();

  Result<> check(CUresult status, const char* function) const;

  // NOLINTNEXTLINE(bugprone-macro-parentheses): it is a declaration
#define KVLANE_DECLARE(function) decltype(&::function) function = nullptr;
  KVLANE_DRIVER_FUNCTIONS(KVLANE_DECLARE)
#undef KVLANE_DECLARE
};

}  // namespace kvlane

// The one way to call the driver. Its Result can't be dropped without a warning.
#define KVLANE_CUDA(function, ...) \
  ::kvlane::Driver::get()->check(::kvlane::Driver::get()->function(__VA_ARGS__), #function)
