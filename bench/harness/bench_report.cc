#include "bench/harness/bench_report.h"

#include <algorithm>
#include <functional>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "agent/system.h"
#include "core/text.h"

namespace kvlane::harness {
namespace {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

struct Summary {
  explicit Summary(const Comparison& row)
      : ms(1e3 * median(row.seconds)),
        ceiling_ms(1e3 * median(row.ceiling_seconds)),
        gb_per_s(static_cast<double>(row.bytes) / 1e6 / ms),
        ceiling_gb_per_s(static_cast<double>(row.bytes) / 1e6 / ceiling_ms) {
    // Round by round, because a machine's speed drifts between rounds more than within one.
    std::vector<double> ratios(row.seconds.size());
    std::ranges::transform(row.ceiling_seconds, row.seconds, ratios.begin(), std::divides());
    ratio = median(ratios);
    ratio_min = std::ranges::min(ratios);
    ratio_max = std::ranges::max(ratios);
  }

  double ms;
  double ceiling_ms;
  double gb_per_s;
  double ceiling_gb_per_s;
  double ratio;
  double ratio_min;
  double ratio_max;
};

}  // namespace

std::string BenchReport::table() const {
  std::string text =
      fmt::format("{} ({}): {} tokens, {}, in scattered blocks of {}\n\n", workload.geometry.name,
                  name(workload.geometry.dtype), workload.tokens, format_bytes(workload.bytes()),
                  workload.block_size);
  constexpr std::string_view kRow = "{:<11}{:<25}{:>8}{:>9}{:>7}   {:<19}{:>8}{:>11}   {}\n";
  text += fmt::format(kRow, "test", "path", "run", "ms", "GB/s", "reference", "ref. ms",
                      "ref. GB/s", "ref. ms / ms (min-max)");
  const auto number = [](double value) { return fmt::format("{:.2f}", value); };
  for (const Comparison& row : comparisons) {
    const Summary s(row);
    text += fmt::format(kRow, row.name, row.path, format_bytes(row.run_bytes), number(s.ms),
                        row.times_a_tail ? "-" : number(s.gb_per_s), row.ceiling,
                        number(s.ceiling_ms), number(s.ceiling_gb_per_s),
                        fmt::format("{:.2f} ({:.2f}-{:.2f})", s.ratio, s.ratio_min, s.ratio_max));
  }
  text +=
      "\nA run is a contiguous piece of the cache. Each reference moves as many bytes, in the same "
      "round;\na ratio above 1 means that the test was faster than its reference.\n";
  if (std::ranges::any_of(comparisons, &Comparison::times_a_tail)) {
    text +=
        "In a streamed hand-off, each layer leaves as soon as prefill has it. Its time is the wait "
        "that is\nleft after the last layer, so it has no GB/s.\n";
  }
  return text + fmt::format(
                    "Medians of {} interleaved rounds. Every byte verified.\n"
                    "Staging: at most {} an agent. Idle: {:.2f}% of a core.\n",
                    comparisons.front().seconds.size(), format_bytes(staging_bytes),
                    idle_cores * 100);
}

std::string BenchReport::json() const {
  const SystemReport system = inspect_system();
  nlohmann::ordered_json out{{"model", workload.geometry.name},
                             {"dtype", name(workload.geometry.dtype)},
                             {"tokens", workload.tokens},
                             {"block_size", workload.block_size},
                             {"rounds", comparisons.front().seconds.size()},
                             {"staging_bytes", staging_bytes},
                             {"idle_cores", idle_cores},
                             {"devices", system.devices}};
  for (const auto& library : system.libraries) out["libraries"][library.name] = library.version;
  for (const Comparison& row : comparisons) {
    const Summary s(row);
    out["results"].push_back({{"name", row.name},
                              {"path", row.path},
                              {"bytes", row.bytes},
                              {"run_bytes", row.run_bytes},
                              {"ms", s.ms},
                              {"gb_per_s", s.gb_per_s},
                              {"ceiling", row.ceiling},
                              {"ceiling_ms", s.ceiling_ms},
                              {"ceiling_gb_per_s", s.ceiling_gb_per_s},
                              {"ratio", s.ratio},
                              {"ratio_min", s.ratio_min},
                              {"ratio_max", s.ratio_max},
                              {"seconds", row.seconds},
                              {"ceiling_seconds", row.ceiling_seconds}});
  }
  return out.dump(2) + "\n";
}

}  // namespace kvlane::harness
