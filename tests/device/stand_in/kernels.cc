// Modules and launches. A kernel is found by its name, and its body runs on the CPU.
#include <atomic>
#include <bit>
#include <chrono>
#include <cstring>
#include <span>
#include <utility>

#include "core/error.h"
#include "kernels/cuda/kernel.h"
#include "tests/device/hold.h"
#include "tests/device/stand_in/machine.h"

namespace kvlane::test::stand_in {
namespace {

using Operation = std::function<bool()>;
// It copies its argument, as a launch does.
using Launch = Operation (*)(Machine&, int device, const void* argument, std::uint32_t blocks);

struct Function {
  Launch launch;
  std::uint32_t threads;
  int device;
};

template <class Kernel>
Operation launch_grid(Machine& machine, int device, const void* argument, std::uint32_t blocks) {
  return [&machine, device, blocks, kernel = *static_cast<const Kernel*>(argument)] {
    const auto check = [&](const void* data) {
      KVLANE_ASSERT(machine.reaches(device, std::bit_cast<CUdeviceptr>(data), 1));
    };
    if constexpr (std::is_base_of_v<cuda::Jobs, Kernel>) {
      check(kernel.jobs);
      for (const cuda::Job& job : std::span(kernel.jobs, kernel.count)) {
        for (const cuda::Side* side : {&job.src, &job.dst}) {
          for (const std::byte* place : side->locate<2>({0, job.units - 1})) check(place);
        }
      }
    }
    // Backwards, because a GPU promises no order.
    for (std::uint32_t block = blocks; block-- > 0;) {
      for (std::uint32_t index = cuda::kThreads; index-- > 0;) kernel({index, block, blocks});
    }
    return true;
  };
}

Operation launch_hold(Machine& machine, int /*device*/, const void* argument, std::uint32_t) {
  const Hold hold = *static_cast<const Hold*>(argument);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::nanoseconds(hold.limit_ns);
  // Its flags may be freed once it has ended.
  return machine.holds.emplace_back([=, ended = std::make_shared<bool>()] {
    if (*ended || std::atomic_ref(hold.flags->released) != 0) return *ended = true;
    if (std::chrono::steady_clock::now() < deadline) return false;
    std::atomic_ref(hold.flags->expired) = 1;
    return *ended = true;
  });
}

template <std::size_t... kIndex>
std::map<std::string, Function> list_functions(int device, std::index_sequence<kIndex...>) {
  return {
      {"kvlane_hold", {launch_hold, 1, device}},
      {"kvlane_kernel_" + std::to_string(kIndex),
       {launch_grid<std::variant_alternative_t<kIndex, cuda::Kernel>>, cuda::kThreads, device}}...};
}

using Module = std::map<std::string, Function>;

Module& module_of(int device) {
  constexpr auto kIndices = std::make_index_sequence<std::variant_size_v<cuda::Kernel>>();
  static auto* const modules =
      new std::array<Module, kDevices>{list_functions(0, kIndices), list_functions(1, kIndices)};
  return modules->at(device);
}

}  // namespace

void Machine::wait_for_holds() {
  wait_until([&] {
    std::erase_if(holds, [](const auto& ended) { return ended(); });
    return holds.empty();
  });
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuda.h has another style
extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call(__func__, Needs::safety, [&](Machine& machine, int device) {
    constexpr std::uint32_t kFatbinMagic = 0xBA55ED50;
    if (std::memcmp(image, &kFatbinMagic, sizeof kFatbinMagic) != 0)
      return CUDA_ERROR_INVALID_IMAGE;
    machine.wait_for_holds();
    *module = reinterpret_cast<CUmodule>(&module_of(device));
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return call(__func__, Needs::context, [&](Machine&, int) {
    Module& module = *reinterpret_cast<Module*>(handle);
    if (!module.contains(name)) return CUDA_ERROR_NOT_FOUND;
    *function = reinterpret_cast<CUfunction>(&module.at(name));
    return CUDA_SUCCESS;
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z,
                        unsigned /*shared_bytes*/, CUstream stream, void** arguments,
                        void** /*extra*/) {
  return call(__func__, Needs::context, [&](Machine& machine, int device) {
    const Function& function = *reinterpret_cast<Function*>(handle);
    if (function.device != device) return CUDA_ERROR_INVALID_HANDLE;
    if (blocks == 0 || blocks >> 31 != 0 || threads != function.threads ||
        blocks_y * blocks_z * threads_y * threads_z != 1)
      return CUDA_ERROR_INVALID_VALUE;
    if (const CUresult planted = machine.plant_fault()) return planted;
    return machine.submit(stream, function.launch(machine, device, arguments[0], blocks));
  });
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace kvlane::test::stand_in
