#include "transport/loop.h"

#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "core/error.h"
#include "transport/endpoint.h"

namespace kvlane::transport {
namespace {

Result<> add_to(const Descriptor& epoll, int descriptor, Loop::Watcher* watcher,
                std::uint32_t events = EPOLLIN) {
  epoll_event event{.events = events, .data = {.ptr = watcher}};
  if (descriptor < 0 || epoll_ctl(epoll.get(), EPOLL_CTL_ADD, descriptor, &event) == 0) return {};
  return errno_error("can't watch an event descriptor");
}

// Closing the descriptor isn't enough while a forked child has a copy.
void remove_from(const Descriptor& epoll, int descriptor) {
  epoll_ctl(epoll.get(), EPOLL_CTL_DEL, descriptor, nullptr);
}

}  // namespace

Loop::Loop()
    : epoll_(epoll_create1(EPOLL_CLOEXEC)), wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

Loop::~Loop() = default;

Result<std::unique_ptr<Loop>> Loop::create() {
  std::unique_ptr<Loop> loop(new Loop);
  if (!loop->epoll_ || !loop->wakeup_) return errno_error("can't make an event descriptor");
  KVLANE_TRY(add_to(loop->epoll_, loop->wakeup_.get(), nullptr));
  return loop;
}

void Loop::post(std::function<void()> task) {
  std::unique_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  const bool must_wake = std::exchange(sleeping_, false);
  lock.unlock();
  if (must_wake) eventfd_write(wakeup_.get(), 1);
}

Result<> Loop::watch(int descriptor, std::uint32_t events, Watcher& watcher) {
  KVLANE_TRY(add_to(epoll_, descriptor, &watcher, events));
  ++watched_;
  return {};
}

void Loop::unwatch(int descriptor) {
  remove_from(epoll_, descriptor);
  --watched_;
}

Result<> Loop::add(Endpoint& endpoint) {
  endpoints_.push_back(&endpoint);
  return add_to(epoll_, endpoint.descriptor(), &endpoint);
}

void Loop::remove(Endpoint& endpoint) {
  remove_from(epoll_, endpoint.descriptor());
  std::erase(endpoints_, &endpoint);
}

void Loop::retire(std::unique_ptr<Endpoint> endpoint) {
  std::ignore = add(*endpoint);  // A closed endpoint is polled even without its descriptor.
  endpoint->close();
  retired_.push_back(std::move(endpoint));
}

bool Loop::run_tasks() {
  {
    const std::scoped_lock lock(mutex_);
    std::swap(running_, tasks_);
  }
  for (auto& task : running_) std::exchange(task, nullptr)();
  const bool any = !running_.empty();
  running_.clear();
  return any;
}

bool Loop::reap(Time now) {
  return std::erase_if(retired_, [&](const auto& endpoint) {
           if (!endpoint->finished(now)) return false;
           remove(*endpoint);
           return true;
         }) != 0;
}

void Loop::progress(bool may_sleep) {
  bool news = run_tasks();
  const auto now = Endpoint::Clock::now();
  for (Endpoint* endpoint : endpoints_) news |= endpoint->progress(now);
  news |= reap(now);

  const auto parked = std::ranges::count_if(endpoints_, &Endpoint::parked);
  may_sleep &= !news;
  if (may_sleep && parked == std::ssize(endpoints_)) return sleep(now);
  // What this finds is no news: a UCX worker's descriptor can stay ready until it is armed.
  if (parked != 0 || watched_ != 0) poll_descriptors(0);
  // The thread that we are waiting for may be waiting for this core.
  if (may_sleep) sched_yield();
}

void Loop::finish() {
  while (run_tasks() || !retired_.empty()) progress(/*may_sleep=*/!retired_.empty());
}

void Loop::sleep(Time now) {
  std::optional<std::chrono::milliseconds> least;
  for (const Endpoint* endpoint : endpoints_) {
    if (const auto interval = endpoint->poll_interval(now))
      least = std::min(*interval, least.value_or(*interval));
  }
  std::unique_lock lock(mutex_);
  if (!tasks_.empty()) return;
  sleeping_ = true;
  lock.unlock();
  poll_descriptors(least ? static_cast<int>(least->count()) : -1);
  lock.lock();
  sleeping_ = false;
}

void Loop::poll_descriptors(int timeout_ms) {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), timeout_ms);
  for (int i = 0; i < count; ++i) {
    if (auto* watcher = static_cast<Watcher*>(events[i].data.ptr)) {
      watcher->on_ready();
    } else {
      eventfd_t ignored = 0;
      eventfd_read(wakeup_.get(), &ignored);
    }
  }
}

}  // namespace kvlane::transport
