// Waits, on a thread of its own, for the points in callers' streams that requests come after.
//
// A wait in one of the agent's streams would hold up other requests, and could not be cancelled.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "device/gpu.h"
#include "protocol/ids.h"

namespace kvlane {

// Its methods are for any thread.
class Fences {
 public:
  using Passed = std::function<void(const Result<>&)>;

  Result<> start(Gpu& gpu);
  // Those of one request pass in the order in which they were added.
  void add(protocol::Serial request, SharedEvent event, Passed passed);
  void drop(protocol::Serial request);
  void stop();

 private:
  struct Fence {
    SharedEvent event;
    Passed passed;
  };

  void run(Gpu& gpu);
  // Returns whether any has passed.
  bool poll();

  std::mutex mutex_;  // Never held across a call of the GPU's, or of `passed`.
  std::condition_variable changed_;
  std::map<protocol::Serial, std::deque<Fence>> waiting_;
  std::vector<std::deque<Fence>> dropped_;  // For the thread to destroy, since that may block.
  bool added_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace kvlane
