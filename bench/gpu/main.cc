// gpu_bench --probe          names the GPU, or exits with 2 if none can be used
// gpu_bench --list           names the benchmarks
// gpu_bench NAME [--trial]   runs one
// gpu_bench --costs [--json] [--fallbacks] [--trial]   counts calls, on the stand-in driver
#include "bench/gpu/pool.h"

namespace kvlane::bench {
namespace {

int probe() {
  const auto gpu = Gpu::open({DeviceKind::cuda});
  fmt::print("{}\n", gpu ? Gpu::describe_all().front() : "no GPU: " + gpu.error().message);
  return gpu ? 0 : 2;
}

int run(const std::vector<std::string>& arguments) {
  const std::string first = arguments.empty() ? "--list" : arguments.front();
  if (first == "--probe") return probe();
  std::size_t known = 1;
  const auto given = [&](const char* flag) {
    const std::size_t times = std::ranges::count(arguments, flag);
    known += times;
    return times != 0;
  };
  const Effort effort = given("--trial") ? Effort{.rounds = 1, .divisor = 64} : Effort{};
  if (first == "--costs") {
    const bool fallbacks = given("--fallbacks");
    const bool json = given("--json");
    if (known != arguments.size())
      throw std::runtime_error("its flags are --json, --fallbacks and --trial");
    report_costs(effort, fallbacks, json);
    return 0;
  }
  for (const auto& benchmarks : {hand_off_benchmarks(), insert_benchmarks()}) {
    for (const Benchmark& benchmark : benchmarks) {
      if (first == "--list") fmt::print("{}\n", benchmark.name);
      if (first != benchmark.name) continue;
      benchmark.run(effort);
      return 0;
    }
  }
  if (first != "--list") throw std::runtime_error("there is no such benchmark; see --list");
  return 0;
}

}  // namespace
}  // namespace kvlane::bench

int main(int count, char** arguments) try {
  return kvlane::bench::run({arguments + 1, arguments + count});
} catch (const std::exception& error) {
  std::fprintf(stderr, "gpu_bench: %s\n", error.what());
  return 1;
}
