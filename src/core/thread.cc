#include "core/thread.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <csignal>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace kvlane {
namespace {

thread_local bool own_thread = false;

}  // namespace

Result<std::thread> start_thread(const std::string& name, std::function<void()> body) {
  try {
    return std::thread([name, body = std::move(body)] {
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
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

void keep_to_cpus(std::span<const int> cpus) {
  cpu_set_t allowed;
  cpu_set_t kept;
  CPU_ZERO(&kept);
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  for (const int cpu : cpus) {
    if (CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &kept);
  }
  if (CPU_COUNT(&kept) != 0) sched_setaffinity(0, sizeof kept, &kept);
}

}  // namespace kvlane
