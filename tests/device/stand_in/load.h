// Tests run on the stand-in driver, or with KVLANE_TEST_GPU=1 on the real one.
#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <stdexcept>

namespace kvlane::test {

inline bool on_stand_in() { return std::getenv("KVLANE_TEST_GPU") == nullptr; }

// Once the stand-in is loaded by its path, kvlane finds it under the driver's name.
inline void* load_driver() {
  static void* const library = [] {
    const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
    void* loaded = dlopen(
        on_stand_in() ? (folder / "stand_in/libcuda.so.1").c_str() : "libcuda.so.1", RTLD_NOW);
    if (loaded == nullptr) throw std::runtime_error(dlerror());
    return loaded;
  }();
  return library;
}

}  // namespace kvlane::test
