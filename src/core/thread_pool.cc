#include "core/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <numeric>
#include <optional>
#include <vector>

#include "core/thread.h"

namespace kvlane {
namespace {

struct Job {
  const std::function<void(std::int64_t)>& task;
  std::int64_t count;
  std::atomic<std::int64_t> next = 0;
  int helpers = 0;  // Pool threads inside work(); under the pool's mutex.

  void work() {
    for (std::int64_t index = next++; index < count; index = next++) task(index);
  }
};

std::vector<int> cores_but(int core) {
  std::vector<int> cores(CPU_SETSIZE);
  std::iota(cores.begin(), cores.end(), 0);
  std::erase(cores, core);
  return cores;
}

class ThreadPool {
 public:
  void run(Job& job, int helpers) {
    std::unique_lock lock(mutex_);
    while (threads_ < helpers) {
      auto thread = start_thread("kvlane-pool", [this] { serve(); });
      if (!thread) break;
      thread->detach();
      ++threads_;
    }
    inviters_core_ = sched_getcpu();
    invitations_.insert(invitations_.end(), helpers, &job);
    lock.unlock();
    invited_.notify_all();

    job.work();

    lock.lock();
    std::erase(invitations_, &job);
    left_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  // If no core is idle, as while PyTorch's workers spin, Linux wakes a thread on its waker's core,
  // where it is no help. It then keeps off that core for as long as invitations keep coming.
  void await_invitation(std::unique_lock<std::mutex>& lock, std::optional<KeptToCpus>& apart) {
    if (!apart) {
      invited_.wait(lock);
    } else if (invited_.wait_for(lock, std::chrono::milliseconds(10)) == std::cv_status::timeout) {
      return apart.reset();
    }
    if (const int core = sched_getcpu(); core == inviters_core_) {
      lock.unlock();
      apart.emplace(cores_but(core));
      lock.lock();
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    std::optional<KeptToCpus> apart;
    while (true) {
      while (invitations_.empty()) await_invitation(lock, apart);
      Job& job = *invitations_.front();
      invitations_.pop_front();
      ++job.helpers;
      lock.unlock();
      job.work();
      lock.lock();
      if (--job.helpers == 0) left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable invited_;
  std::condition_variable left_;
  std::deque<Job*> invitations_;
  int threads_ = 0;
  int inviters_core_ = -1;
};

// Never destroyed, because its threads never end. A forked child has none of them, and perhaps a
// locked mutex, so it gets a pool of its own.
ThreadPool& thread_pool() {
  static ThreadPool* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new ThreadPool; });
    return new ThreadPool;
  }();
  return *instance;
}

}  // namespace

int default_threads() { return std::min(available_cores(), 8); }

void parallel_for(std::int64_t count, int threads, const std::function<void(std::int64_t)>& task) {
  Job job{.task = task, .count = count};
  const auto helpers = static_cast<int>(std::min<std::int64_t>({count, threads, kMaxThreads})) - 1;
  if (helpers > 0) {
    thread_pool().run(job, helpers);
  } else {
    job.work();
  }
}

}  // namespace kvlane
