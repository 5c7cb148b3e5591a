// Polls the workers that are awake, and sleeps on the descriptors of the rest.
#include "transport/ucx/ucx_transport.h"

#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <utility>

#include "core/descriptor.h"
#include "core/error.h"
#include "transport/ucx/context.h"
#include "transport/ucx/links.h"
#include "transport/ucx/worker.h"

namespace kvlane::transport::ucx {
namespace {

// The running kernel's id. Containers share it without always sharing memory, so a link still has
// to try.
std::string find_locality(const Context& context) {
  const bool can_map = std::ranges::any_of(context.devices(), [](const std::string& device) {
    return device.starts_with("sysv/") || device.starts_with("posix/");
  });
  std::string id;
  if (can_map) std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

class UcxTransport final : public Transport {
 public:
  UcxTransport(std::unique_ptr<Context> context, std::string locality)
      : context_(std::move(context)), locality_(std::move(locality)) {}
  UcxTransport(const UcxTransport&) = delete;
  UcxTransport& operator=(const UcxTransport&) = delete;
  ~UcxTransport() override {
    while (!workers_.empty()) progress(true);
  }

  Result<> start() {
    if (!epoll_ || !wakeup_) return errno_error("can't make an event descriptor");
    return watch(wakeup_.get(), nullptr);
  }

  [[nodiscard]] std::string_view name() const override { return "ucx"; }
  [[nodiscard]] const std::string& locality() const override { return locality_; }
  [[nodiscard]] std::size_t staging_bytes() const override { return context_->allocated_bytes(); }

  Result<std::unique_ptr<Sender>> open_sender(std::string_view peer_locality,
                                              const LinkEvents& events) override {
    KVLANE_ASSIGN(Worker * worker, add_worker());
    const bool same_host = !locality_.empty() && locality_ == peer_locality;
    return make_sender(*context_, *worker, same_host, events);
  }

  Result<std::unique_ptr<Link>> open_receiver(const LinkEvents& events) override {
    KVLANE_ASSIGN(Worker * worker, add_worker());
    return make_receiver(*worker, events);
  }

  void progress(bool may_sleep) override {
    const auto now = Worker::Clock::now();
    for (const auto& worker : workers_) worker->progress(now);
    // A destroyed worker gives back slots, for which another link may be waiting.
    if (reap_workers(now)) return;

    const auto parked = std::ranges::count_if(workers_, &Worker::parked);
    if (may_sleep && parked == std::ssize(workers_)) {
      const bool busy = std::ranges::any_of(workers_, &Worker::busy);
      poll_descriptors(busy ? static_cast<int>(Worker::kBusyPoll.count()) : -1);
      return;
    }
    if (parked != 0) poll_descriptors(0);
    // The thread that we are waiting for may be waiting for this core.
    if (may_sleep) sched_yield();
  }

  void wake() override { eventfd_write(wakeup_.get(), 1); }

 private:
  Result<> watch(int descriptor, Worker* worker) {
    epoll_event event{.events = EPOLLIN, .data = {.ptr = worker}};
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event) == 0) return {};
    return errno_error("can't watch an event descriptor");
  }

  Result<Worker*> add_worker() {
    KVLANE_ASSIGN(auto worker, Worker::create(*context_));
    KVLANE_TRY(watch(worker->descriptor(), worker.get()));
    return workers_.emplace_back(std::move(worker)).get();
  }

  // Returns whether there were any.
  bool reap_workers(Worker::Clock::time_point now) {
    return std::erase_if(workers_, [&](const auto& worker) {
             if (!worker->finished(now)) return false;
             // Closing it isn't enough while a forked child has a copy.
             epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, worker->descriptor(), nullptr);
             return true;
           }) != 0;
  }

  void poll_descriptors(int timeout_ms) {
    std::array<epoll_event, 64> events;
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), timeout_ms);
    for (int i = 0; i < count; ++i) {
      if (auto* worker = static_cast<Worker*>(events[i].data.ptr)) {
        if (worker->parked()) worker->unpark();
      } else {
        eventfd_t ignored = 0;
        eventfd_read(wakeup_.get(), &ignored);
      }
    }
  }

  std::unique_ptr<Context> context_;
  std::string locality_;
  Descriptor epoll_{epoll_create1(EPOLL_CLOEXEC)};
  Descriptor wakeup_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::vector<std::unique_ptr<Worker>> workers_;
};

}  // namespace

Result<std::unique_ptr<Transport>> create(const Options& options) {
  KVLANE_ASSIGN(auto context, Context::create(options));
  std::string locality = options.shared_memory ? find_locality(*context) : "";
  auto transport = std::make_unique<UcxTransport>(std::move(context), std::move(locality));
  KVLANE_TRY(transport->start());
  return transport;
}

std::string version() { return ucp_get_version_string(); }

Result<std::vector<std::string>> devices() {
  KVLANE_ASSIGN(const auto context, Context::create({.loopback_only = false}));
  return context->devices();
}

}  // namespace kvlane::transport::ucx
