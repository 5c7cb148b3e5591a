// A hand-off between two processes, against one flat copy of as many bytes by the driver.
#include "bench/gpu/pair.h"

namespace kvlane::bench {
namespace {

constexpr std::int64_t kBytes = std::int64_t{1} << 30;

// The flat copy goes from the GPU to `flat_target`.
void run(const Route& route, Place flat_target, Effort effort) {
  const std::int64_t bytes = kBytes / effort.divisor;
  effort.rounds = std::min(effort.rounds, 5);  // To fill and verify the cache takes a second.
  Pair pair(route, bytes);
  Gpu& gpu = *must(Gpu::open({DeviceKind::cuda}));
  const Pool from(gpu, Place::device, DType::bfloat16, bytes);
  const Pool to(gpu, flat_target, DType::bfloat16, bytes);
  const auto stream = must(gpu.make_stream());
  const auto copy_flat = [&] {
    must(stream->copy(to.data(), from.data(), bytes));
    must(stream->finish());
  };
  compare(
      effort, bytes, [&] { return pair.hand_off().seconds; },
      flat_target == Place::device ? "flat_device_copy" : "flat_pinned_copy",
      [&] { return seconds_of(copy_flat); });
}

}  // namespace

std::vector<Benchmark> hand_off_benchmarks() {
  const AgentOptions allowing{.allow_direct = true};
  const std::vector<std::pair<Route, Place>> cases{
      {{"mapped, runs of 32 KiB", "mapped device memory", allowing}, Place::device},
      {{"mapped, runs of 256 B", "mapped device memory", allowing, false, true}, Place::device},
      {{"the ring on the GPU", "ucx device memory"}, Place::device},
      {{"a pinned ring", "shared memory", {.device_staging_bytes = 0}}, Place::pinned},
      {{"pinned slots and TCP", "tcp/lo", {.shared_memory = false}}, Place::pinned}};
  std::vector<Benchmark> all;
  all.reserve(cases.size());
  for (const auto& [route, target] : cases)
    all.push_back({"hand-off of 1 GiB: " + route.name, std::bind_front(run, route, target)});
  return all;
}

}  // namespace kvlane::bench
