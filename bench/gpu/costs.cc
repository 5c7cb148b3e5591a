// What a hand-off of 1 GiB costs on each route, in calls of the driver and in the CPU's time. Only
// the stand-in driver counts those. They are the agent's own, and say nothing of a GPU's speed.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fmt/format.h>

#include "bench/gpu/pair.h"
#include "transport/transport.h"

namespace kvlane::bench {
namespace {

constexpr std::int64_t kGib = std::int64_t{1} << 30;

std::vector<Route> list_routes(bool fallbacks) {
  std::vector<Route> routes{
      {"device ring", " device memory"},
      {"mapped, allow_direct", "mapped device memory", {.allow_direct = true}},
      {"mapped, allocated", "mapped device memory", {}, /*allocated=*/true}};
  for (const std::string_view library : transport::names()) {
    routes.push_back({fmt::format("pinned slots, {} over TCP", library),
                      "tcp/lo",
                      {.transport = std::string(library), .shared_memory = false}});
  }
  if (!fallbacks) return routes;
  routes.push_back({"pinned ring", "shared memory", {.device_staging_bytes = 0}});
  routes.push_back({.name = "GPU to host",
                    .reported = "shared memory",
                    .places = {Place::device, Place::pageable}});
  routes.push_back({.name = "host to GPU",
                    .reported = "shared memory",
                    .places = {Place::pageable, Place::device}});
  return routes;
}

// For each figure, the median of the larger side's. The first hand-off only brings the link up.
Usage measure(const Route& route, Effort effort) {
  Pair pair(route, kGib / effort.divisor);
  pair.hand_off();
  std::vector<double> cpu_ms;
  std::vector<std::int64_t> calls;
  std::int64_t allocations = 0;
  for (int round = 0; round < std::min(effort.rounds, 3); ++round) {
    const auto [prefill, decode] = pair.hand_off().usage;
    cpu_ms.push_back(std::max(prefill.cpu_ms, decode.cpu_ms));
    calls.push_back(std::max(prefill.driver_calls, decode.driver_calls));
    allocations += prefill.allocations + decode.allocations;
  }
  std::ranges::sort(cpu_ms);
  std::ranges::sort(calls);
  if (calls.front() == 0) throw std::runtime_error("this needs the stand-in driver");
  return {cpu_ms[cpu_ms.size() / 2] * static_cast<double>(effort.divisor),
          calls[calls.size() / 2] * effort.divisor, allocations};
}

// A process that has used the driver can't fork another that does.
Usage measure_in_child(const Route& route, Effort effort) {
  static auto* const shared = static_cast<Usage*>(
      mmap(nullptr, sizeof(Usage), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  std::fflush(stdout);
  const pid_t child = fork();
  if (child == 0) {
    *shared = measure(route, effort);
    _exit(0);
  }
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) != child || status != 0)
    throw std::runtime_error(fmt::format("the route \"{}\" has failed", route.name));
  return *shared;
}

}  // namespace

void report_costs(Effort effort, bool fallbacks, bool json) {
  std::vector<std::string> objects;
  if (!json) {
    fmt::print(
        "For each GiB, on the busier side, with a stand-in driver and no "
        "GPU:\n{:36}{:>14}{:>28}{:>13}\n",
        "route", "driver calls", "CPU ms outside the driver", "allocations");
  }
  for (const Route& route : list_routes(fallbacks)) {
    const auto [cpu_ms, calls, allocations] = measure_in_child(route, effort);
    objects.push_back(fmt::format(
        R"({{"route": "{}", "one_host": {}, "driver_calls_per_gib": {}, "cpu_ms_per_gib": {:.2f}, )"
        R"("allocations_after_link_up": {}}})",
        route.name, route.options.shared_memory, calls, cpu_ms, allocations));
    if (!json) fmt::print("{:36}{:14}{:28.1f}{:13}\n", route.name, calls, cpu_ms, allocations);
  }
  if (json) fmt::print("[\n  {}\n]\n", fmt::join(objects, ",\n  "));
}

}  // namespace kvlane::bench
