// The process's pool of helper threads. They start on first use and sleep when idle.
#pragma once

#include <cstdint>
#include <functional>

namespace kvlane {

inline constexpr int kMaxThreads = 64;

// One a core, up to the few that it takes to saturate a socket's memory.
int default_threads();

// Runs task(0) to task(count - 1) on at most `threads` threads, the caller's included, and returns
// when all have finished. The caller works too, so a busy pool slows a call but can't stall it.
void parallel_for(std::int64_t count, int threads, const std::function<void(std::int64_t)>& task);

}  // namespace kvlane
