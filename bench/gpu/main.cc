// With --probe it only names the GPU, or exits with 2 if none can be used.
#include "bench/gpu/pool.h"

int main(int count, char** arguments) try {
  if (count > 1 && std::string_view(arguments[1]) == "--probe") {
    const auto gpu = kvlane::Gpu::open({kvlane::DeviceKind::cuda});
    fmt::print("{}\n",
               gpu ? kvlane::Gpu::describe_all().front() : "no GPU: " + gpu.error().message);
    return gpu ? 0 : 2;
  }
  kvlane::bench::compare_hand_offs();
  kvlane::bench::compare_inserts(
      *kvlane::bench::must(kvlane::Gpu::open({kvlane::DeviceKind::cuda})));
} catch (const std::exception& error) {
  std::fprintf(stderr, "gpu_bench: %s\n", error.what());
  return 1;
}
