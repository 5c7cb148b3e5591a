// Moves the chunks of weights. Quantizing takes too long for a lane, so other threads do it.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "agent/channel/copier.h"

namespace kvlane {

// Threads that start when there is work for them, up to default_threads().
class Packers {
 public:
  Packers() = default;
  Packers(const Packers&) = delete;
  Packers& operator=(const Packers&) = delete;
  ~Packers();

  // For any thread. It fails only if not even one can be started.
  Result<> post(std::function<void()> task);

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> threads_;
  std::size_t idle_ = 0;
  bool stopping_ = false;
};

// A copier that takes parcels itself, and leaves all else to `of_cache`. `gpu` is the agent's.
std::shared_ptr<Copier> add_parcels(std::shared_ptr<Copier> of_cache, Gpu* gpu, Packers& packers,
                                    transport::Loop& lane);

}  // namespace kvlane
