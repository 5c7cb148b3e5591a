// What one thread does: tasks that others post, and the polling of endpoints. It sleeps on the
// descriptors of those that are quiet.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "core/descriptor.h"
#include "kvlane/result.h"

namespace kvlane::transport {

class Endpoint;

class Loop {
 public:
  class Watcher {
   public:
    virtual void on_ready() = 0;

   protected:
    ~Watcher() = default;
  };

  static Result<std::unique_ptr<Loop>> create();
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop();

  // The only call for other threads. Tasks run in the order in which they were posted.
  void post(std::function<void()> task);

  // Moves all on. With `may_sleep`, and once all has been quiet for a moment, it sleeps until there
  // is something to do.
  void progress(bool may_sleep);
  // Until no task is left, and every retired endpoint is gone.
  void finish();

  // Until unwatch, `watcher` is called whenever the descriptor has those of epoll's events.
  Result<> watch(int descriptor, std::uint32_t events, Watcher& watcher);
  void unwatch(int descriptor);

  Result<> add(Endpoint& endpoint);
  void remove(Endpoint& endpoint);
  // Closes it, and destroys it once the library has let go.
  void retire(std::unique_ptr<Endpoint> endpoint);

 private:
  using Time = std::chrono::steady_clock::time_point;

  Loop();

  // Each returns whether it has done anything.
  bool run_tasks();
  bool reap(Time now);

  void sleep(Time now);
  void poll_descriptors(int timeout_ms);

  Descriptor epoll_;
  Descriptor wakeup_;
  std::size_t watched_ = 0;  // Beside the endpoints.
  std::vector<Endpoint*> endpoints_;
  std::vector<std::unique_ptr<Endpoint>> retired_;
  std::vector<std::function<void()>> running_;

  std::mutex mutex_;  // For these two.
  std::vector<std::function<void()>> tasks_;
  bool sleeping_ = false;
};

}  // namespace kvlane::transport
