#include "device/driver.h"

#include <dlfcn.h>

namespace kvlane {
namespace {

template <class Function>
Result<> find(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (function != nullptr) return {};
  return fail(ErrorKind::unsupported, "the NVIDIA driver lacks {}; upgrade it", symbol);
}

Result<Driver> load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr)
    return fail(ErrorKind::unsupported, "there is no NVIDIA driver ({})", dlerror());
  Driver driver;
#define KVLANE_SPELL(symbol) #symbol
#define KVLANE_FIND(function) KVLANE_TRY(find(library, KVLANE_SPELL(function), driver.function));
  KVLANE_DRIVER_FUNCTIONS(KVLANE_FIND)
  if (const auto started = driver.check(driver.cuInit(0), "cuInit"); !started)
    return fail(ErrorKind::unsupported, "the NVIDIA driver has no GPU to give ({})",
                started.error().message);
  return driver;
}

}  // namespace

const Result<Driver>& Driver::get() {
  static const auto* const driver = new Result<Driver>(load());
  return *driver;
}

Result<> Driver::check(CUresult status, const char* function) const {
  if (status == CUDA_SUCCESS) return {};
  const char* text = nullptr;
  if (cuGetErrorString(status, &text) != CUDA_SUCCESS) text = "an error without a name";
  return fail(status == CUDA_ERROR_OUT_OF_MEMORY ? ErrorKind::exhausted : ErrorKind::io,
              "{}: {} ({})", function, text, static_cast<int>(status));
}

}  // namespace kvlane
