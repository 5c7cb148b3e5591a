// Runs the protocol's state machines and the channels through seeded faults, on every core.
#include <unistd.h>

#include <atomic>
#include <charconv>
#include <csignal>
#include <cstdio>
#include <mutex>
#include <thread>
#include <vector>

#include <fmt/core.h>

#include "core/text.h"
#include "core/thread.h"
#include "tests/simulation/world.h"

namespace kvlane::simulation {
namespace {

thread_local std::uint64_t current_seed = 0;

void report_crash(int signal) {
  char line[64] = "crashed at seed ";  // NOLINT(modernize-avoid-c-arrays)
  char* end = std::to_chars(line + 16, line + 63, current_seed).ptr;
  *end++ = '\n';
  std::ignore = write(STDERR_FILENO, line, end - line);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

// So that the runs can't become too tame, or too wild, unnoticed.
bool saw_every_outcome(const Tally& tally) {
  bool all = true;
  for (const char* outcome : {"pull ok",
                              "pull ok by mapped",
                              "pull ok by link first+other",
                              "pull ok by link first direct",
                              "pull io",
                              "pull cancelled",
                              "pull corrupt",
                              "pull denied",
                              "pull expired",
                              "pull mismatch",
                              "pull peer_lost",
                              "pull timed_out",
                              "offer ok",
                              "offer expired",
                              "hold ok",
                              "resumed connection",
                              "resumed link",
                              "resumed pull",
                              "weights pull ok",
                              "weights pull peer_lost",
                              "weights pull cancelled",
                              "weights pull corrupt",
                              "weights offer ok",
                              "weights offer timed_out"}) {
    if (tally.contains(outcome)) continue;
    fmt::print(stderr, "no request ended as \"{}\"\n", outcome);
    all = false;
  }
  return all;
}

bool run(std::uint64_t first, std::uint64_t count) {
  std::atomic<std::uint64_t> taken = 0;
  std::atomic<bool> failed = false;
  std::mutex mutex;
  Tally total;
  const auto work = [&] {
    Tally tally;
    for (std::uint64_t next = taken++; next < count && !failed; next = taken++) {
      try {
        simulate(current_seed = first + next, /*traced=*/count == 1, tally);
      } catch (const std::exception& error) {
        failed = true;
        fmt::print(stderr, "seed {0}: {1}\ntrace it with: ./dev simulate 1 {0}\n", current_seed,
                   error.what());
      }
    }
    const std::scoped_lock lock(mutex);
    for (const auto& [outcome, times] : tally) total[outcome] += times;
  };
  {
    std::vector<std::jthread> threads(available_cores());
    for (std::jthread& thread : threads) thread = std::jthread(work);
  }
  if (failed) return false;
  for (const auto& [outcome, times] : total) fmt::print("{:>10}  {}\n", times, outcome);
  fmt::print("{} seeds from {}: every promise held\n", count, first);
  return count < 500 || saw_every_outcome(total);
}

}  // namespace
}  // namespace kvlane::simulation

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  const auto count = kvlane::parse_integer<std::uint64_t>(argc > 1 ? argv[1] : "");
  const auto first = kvlane::parse_integer<std::uint64_t>(argc > 2 ? argv[2] : "0");
  if (!count || !first || argc > 3) {
    std::fputs("usage: simulate SEEDS [FIRST_SEED]; a single seed is traced\n", stderr);
    return 2;
  }
  for (const int signal : {SIGABRT, SIGSEGV, SIGFPE})
    std::signal(signal, kvlane::simulation::report_crash);
  return kvlane::simulation::run(*first, *count) ? 0 : 1;
}
