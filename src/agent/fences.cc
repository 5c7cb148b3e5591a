#include "agent/fences.h"

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/thread.h"

namespace kvlane {

Result<> Fences::start(Gpu& gpu) {
  KVLANE_ASSIGN(thread_, start_thread("kvlane-fences", [this, &gpu] { run(gpu); }));
  return {};
}

void Fences::add(protocol::Serial request, SharedEvent event, Passed passed) {
  const std::scoped_lock lock(mutex_);
  if (stopping_) return;
  waiting_[request].push_back({std::move(event), std::move(passed)});
  added_ = true;
  changed_.notify_one();
}

void Fences::drop(protocol::Serial request) {
  const std::scoped_lock lock(mutex_);
  if (auto dropped = waiting_.extract(request)) dropped_.push_back(std::move(dropped.mapped()));
  if (!dropped_.empty()) changed_.notify_one();
}

void Fences::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    changed_.notify_one();
  }
  if (thread_.joinable()) thread_.join();
}

// CUDA could call back instead, but only by stalling the caller's stream meanwhile.
void Fences::run(Gpu& gpu) {
  const auto visit = Gpu::visit(&gpu);  // If it fails, so does each query, which says why.
  constexpr std::chrono::microseconds kLongestPause(160);
  std::chrono::microseconds pause(0);
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopping_ || !waiting_.empty() || !dropped_.empty(); });
    changed_.wait_for(lock, pause, [&] { return stopping_ || added_; });
    if (stopping_) return;
    const bool added = std::exchange(added_, false);
    const auto dropped = std::exchange(dropped_, {});
    lock.unlock();
    pause = poll() || added ? std::chrono::microseconds(0)
                            : std::min(pause + kLongestPause / 8, kLongestPause);
  }
}

bool Fences::poll() {
  std::vector<std::pair<protocol::Serial, Fence>> firsts;
  std::unique_lock lock(mutex_);
  firsts.reserve(waiting_.size());
  for (const auto& [request, fences] : waiting_) firsts.emplace_back(request, fences.front());
  lock.unlock();

  bool any = false;
  for (const auto& [request, fence] : firsts) {
    const Result<bool> done = fence.event->done();
    if (done && !*done) continue;
    any = true;
    lock.lock();
    const auto found = waiting_.find(request);
    if (found != waiting_.end() && found->second.front().event == fence.event) {
      found->second.pop_front();
      if (found->second.empty()) waiting_.erase(found);
    }
    lock.unlock();
    fence.passed(done ? Result<>() : done.error());
  }
  return any;
}

}  // namespace kvlane
