#include "core/thread.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <csignal>
#include <optional>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace kvlane {
namespace {

thread_local bool own_thread = false;
thread_local std::optional<cpu_set_t> cores_before;  // Set while the thread is narrowed.

void set_cores(const std::optional<cpu_set_t>& cores) {
  if (cores) sched_setaffinity(0, sizeof *cores, &*cores);
}

}  // namespace

Result<std::thread> start_thread(const std::string& name, std::function<void()> body) {
  try {
    return std::thread([name, cores = cores_before, body = std::move(body)] {
      set_cores(cores);
      sigset_t signals;
      sigfillset(&signals);
      for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) sigdelset(&signals, fault);
      pthread_sigmask(SIG_BLOCK, &signals, nullptr);
      pthread_setname_np(pthread_self(), name.c_str());
      own_thread = true;
      body();
    });
  } catch (const std::system_error& error) {
    return fail(ErrorKind::exhausted, "can't start the thread {}: {}", name, error.what());
  }
}

bool on_own_thread() { return own_thread; }

int available_cores() {
  if (cores_before) return CPU_COUNT(&*cores_before);
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

KeptToCpus::KeptToCpus(std::span<const int> cpus) {
  cpu_set_t allowed;
  cpu_set_t kept;
  CPU_ZERO(&kept);
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  for (const int cpu : cpus) {
    if (CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &kept);
  }
  if (CPU_COUNT(&kept) == 0) return;
  cores_before = allowed;
  set_cores(kept);
}

KeptToCpus::~KeptToCpus() { set_cores(std::exchange(cores_before, std::nullopt)); }

}  // namespace kvlane
