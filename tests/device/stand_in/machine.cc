// Devices, contexts and the controls.
#include "tests/device/stand_in/machine.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <ctime>

#include "tests/device/stand_in/controls.h"

namespace kvlane::test::stand_in {
namespace {

std::array<std::byte, kDevices> primary_contexts;

CUcontext context_of(int device) {
  return reinterpret_cast<CUcontext>(&primary_contexts.at(device));
}

class CpuTimer {
 public:
  CpuTimer() = default;
  CpuTimer(const CpuTimer&) = delete;
  CpuTimer& operator=(const CpuTimer&) = delete;
  ~CpuTimer() { Machine::get().cpu_ns += now_ns() - start_ns_; }

 private:
  static std::int64_t now_ns() {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1'000'000'000 + time.tv_nsec;
  }

  std::int64_t start_ns_ = now_ns();
};

template <class T>
CUresult describe(std::string_view function, CUdevice device, T* answer, T value) {
  return call(function, Needs::init, [&](Machine&, int) {
    if (device < 0 || device >= kDevices) return CUDA_ERROR_INVALID_DEVICE;
    *answer = value;
    return CUDA_SUCCESS;
  });
}

}  // namespace

Caller& Caller::get() {
  thread_local Caller caller;
  return caller;
}

Machine& Machine::get() {
  static auto* const machine = new Machine;
  return *machine;
}

void Machine::wait_until(const std::function<bool()>& done) {
  while (!done()) {
    mutex.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    mutex.lock();
  }
}

CUresult Machine::plant_fault() {
  return calls_to_fault-- == 0 ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

CUresult call(std::string_view function, Needs needs,
              const std::function<CUresult(Machine&, int)>& body) {
  Machine& machine = Machine::get();
  const CpuTimer timer;
  // The mutex may have been held at a fork.
  if (needs >= Needs::init && machine.started_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  const std::scoped_lock lock(machine.mutex);
  function = function.substr(0, function.find('_'));
  ++machine.calls[std::string(function)];
  if (machine.forbidden.contains(function)) return CUDA_ERROR_NOT_SUPPORTED;
  const std::vector<int>& contexts = Caller::get().contexts;
  if (needs >= Needs::context && contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (needs >= Needs::safety) {
    if (const CUresult allowed = machine.allow_unsafe_call()) return allowed;
  }
  return body(machine, contexts.empty() ? -1 : contexts.back());
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuda.h has another style
extern "C" {

CUresult cuInit(unsigned flags) {
  return call(__func__, Needs::nothing, [&](Machine& machine, int) {
    if (machine.started_in == 0) machine.started_in = getpid();
    if (machine.started_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
    return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  });
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_UNKNOWN ? "a planted fault" : "the stand-in refuses";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) { return describe(__func__, 0, count, kDevices); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return describe(__func__, ordinal, device, ordinal);
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  std::snprintf(name, length, "a stand-in driver, and no GPU");
  return describe(__func__, device, &length, length);
}

CUresult cuDeviceGetPCIBusId(char* address, int length, CUdevice device) {
  std::snprintf(address, length, "FFFF:%02X:00.0", 0xA0 + device);
  return describe(__func__, device, &length, length);
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice device) {
  return describe(__func__, device, bytes, kDeviceBytes);
}

// As on an A100, a card's writes need a flush.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)
    return describe(__func__, device, value, int{CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST});
  return describe(__func__, device, value,
                  attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0);
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget /*target*/,
                                    CUflushGPUDirectRDMAWritesScope /*scope*/) {
  return call(__func__, Needs::context, [](Machine&, int) { return CUDA_SUCCESS; });
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  return call(__func__, Needs::safety, [&](Machine& machine, int device) {
    if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
    if (peer != context_of(1 - device)) return CUDA_ERROR_INVALID_CONTEXT;
    return machine.peers.emplace(device, 1 - device).second
               ? CUDA_SUCCESS
               : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return describe(__func__, device, context, context_of(std::clamp(device, 0, kDevices - 1)));
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return call(__func__, Needs::init, [&](Machine&, int) {
    for (int device = 0; device < kDevices; ++device) {
      if (context != context_of(device)) continue;
      Caller::get().contexts.push_back(device);
      return CUDA_SUCCESS;
    }
    return CUDA_ERROR_INVALID_CONTEXT;
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return call(__func__, Needs::context, [&](Machine&, int device) {
    if (context != nullptr) *context = context_of(device);
    Caller::get().contexts.pop_back();
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return call(__func__, Needs::init, [&](Machine&, int device) {
    *context = device < 0 ? nullptr : context_of(device);
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return call(__func__, Needs::context, [&](Machine&, int) {
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = -5;
    return CUDA_SUCCESS;
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

void stand_in_finish_all() {
  Machine& machine = Machine::get();
  const std::scoped_lock lock(machine.mutex);
  std::erase_if(machine.used_queues,
                [&](const auto& queue) { return machine.run_to(*queue, queue->end()); });
}

void stand_in_fail_after(std::int64_t calls) {
  const std::scoped_lock lock(Machine::get().mutex);
  Machine::get().calls_to_fault = calls;
}

void stand_in_freeze(bool frozen) {
  const std::scoped_lock lock(Machine::get().mutex);
  Machine::get().frozen = frozen;
}

void stand_in_forbid(const char* function, bool forbidden) {
  const std::scoped_lock lock(Machine::get().mutex);
  Machine::get().forbidden.erase(function);
  if (forbidden) Machine::get().forbidden.insert(function);
}

void stand_in_card_copy(void* dst, const void* src, std::size_t bytes) {
  const std::scoped_lock lock(Machine::get().mutex);
  Machine::get().open_memory(true);
  std::memcpy(dst, src, bytes);
  Machine::get().open_memory(false);
}

std::int64_t stand_in_cpu_ns() { return Machine::get().cpu_ns; }

std::int64_t stand_in_calls(const char* function) {
  const std::scoped_lock lock(Machine::get().mutex);
  std::int64_t total = 0;
  for (const auto& [name, count] : Machine::get().calls) {
    if (*function == '\0' || name == function) total += count;
  }
  return total;
}
}

}  // namespace kvlane::test::stand_in
