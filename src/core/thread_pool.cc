#include "core/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "core/thread.h"

namespace kvlane {
namespace {

struct Job {
  const std::function<void(std::int64_t)>& task;
  std::int64_t count;
  int callers_core = sched_getcpu();
  std::atomic<std::int64_t> next = 0;
  int helpers = 0;  // Pool threads inside work(); under the pool's mutex.

  void work() {
    for (std::int64_t index = next++; index < count; index = next++) task(index);
  }
};

// If no core is idle, as while PyTorch's workers spin, Linux wakes a thread on its waker's core.
void leave_core() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(sched_getcpu(), &others);
  sched_setaffinity(0, sizeof others, &others);
  sched_setaffinity(0, sizeof allowed, &allowed);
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
    invitations_.insert(invitations_.end(), helpers, &job);
    lock.unlock();
    invited_.notify_all();

    job.work();

    lock.lock();
    std::erase(invitations_, &job);
    left_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      invited_.wait(lock, [&] { return !invitations_.empty(); });
      Job& job = *invitations_.front();
      invitations_.pop_front();
      ++job.helpers;
      lock.unlock();
      if (sched_getcpu() == job.callers_core) leave_core();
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
