// Owns the libraries and their endpoints. It polls those that are awake, and sleeps on the
// descriptors of the rest.
#include "transport/hub.h"

#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <utility>

#include "core/descriptor.h"
#include "core/error.h"
#include "core/log.h"
#include "transport/links.h"

namespace kvlane::transport {
namespace {

class Hub final : public Transport {
 public:
  Hub(std::vector<Library> libraries, const Options& options)
      : libraries_(std::move(libraries)), options_(options), staging_(options.staging_bytes) {
    for (const Region& region : options.pool)
      pool_.emplace_back(region.bytes, options.device, options.writable);
  }
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;
  ~Hub() override {
    while (!endpoints_.empty()) progress(true);
  }

  Result<> start() {
    if (!epoll_ || !wakeup_) return errno_error("can't make an event descriptor");
    KVLANE_TRY(watch(wakeup_.get(), nullptr));
    // Another library is no way round a setting that is wrong.
    auto first = backend(libraries_.front().name);
    for (; !first && first.error().kind == ErrorKind::unsupported && libraries_.size() > 1;
         first = backend(libraries_.front().name)) {
      log(LogLevel::warning, "trying another transport: {}", first.error().message);
      libraries_.erase(libraries_.begin());
    }
    if (!first) return first.error();
    // The running kernel's id. Containers share it without always sharing memory, so a link still
    // has to try.
    if (options_.shared_memory && (*first)->allows_shared_memory())
      std::ifstream("/proc/sys/kernel/random/boot_id") >> locality_;
    return {};
  }

  [[nodiscard]] std::vector<std::string> libraries() const override {
    std::vector<std::string> names(libraries_.size());
    std::ranges::transform(libraries_, names.begin(), &Library::name);
    return names;
  }
  [[nodiscard]] const std::string& locality() const override { return locality_; }
  [[nodiscard]] std::size_t staging_bytes() const override { return staging_.allocated_bytes(); }

  Result<std::unique_ptr<Sender>> open_sender(const LinkTerms& terms,
                                              const LinkEvents& events) override {
    KVLANE_ASSIGN(const LinkResources resources, add_endpoint(terms));
    return make_sender(resources, terms, events);
  }

  Result<std::unique_ptr<Receiver>> open_receiver(const LinkTerms& terms,
                                                  const LinkEvents& events) override {
    KVLANE_ASSIGN(const LinkResources resources, add_endpoint(terms));
    return make_receiver(resources, terms, events);
  }

  void progress(bool may_sleep) override {
    const auto now = Endpoint::Clock::now();
    for (const auto& endpoint : endpoints_) endpoint->progress(now);
    // A destroyed endpoint gives back slots, for which another link may be waiting.
    if (reap(now)) return;

    const auto parked = std::ranges::count_if(endpoints_, &Endpoint::parked);
    if (may_sleep && parked == std::ssize(endpoints_)) return poll_descriptors(sleep_ms(now));
    if (parked != 0) poll_descriptors(0);
    // The thread that we are waiting for may be waiting for this core.
    if (may_sleep) sched_yield();
  }

  void wake() override { eventfd_write(wakeup_.get(), 1); }

 private:
  Result<Backend*> backend(const std::string& name) {
    if (const auto found = backends_.find(name); found != backends_.end())
      return found->second.get();
    const auto library = std::ranges::find(libraries_, name, &Library::name);
    KVLANE_ASSERT(library != libraries_.end());
    KVLANE_TRY(check_spare_descriptors());
    KVLANE_ASSIGN(auto started, library->start(options_));
    Backend& backend = *(backends_[name] = std::move(started));
    if (options_.link_reads) register_pool(backend);
    return &backend;
  }

  // Now, since pinning a pool can take seconds.
  void register_pool(Backend& backend) {
    for (LinkMemory& memory : pool_) {
      if (const auto registered = memory.registration(backend); !registered) {
        return log(LogLevel::warning, "hand-offs will be packed, and not direct: {}",
                   registered.error().message);
      }
    }
  }

  Result<> watch(int descriptor, Endpoint* endpoint) {
    epoll_event event{.events = EPOLLIN, .data = {.ptr = endpoint}};
    if (descriptor < 0 || epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event) == 0)
      return {};
    return errno_error("can't watch an event descriptor");
  }

  Result<LinkResources> add_endpoint(const LinkTerms& terms) {
    KVLANE_ASSIGN(Backend * library, backend(terms.library));
    KVLANE_TRY(check_spare_descriptors());
    KVLANE_ASSIGN(auto endpoint, library->open_endpoint(staging_));
    KVLANE_TRY(watch(endpoint->descriptor(), endpoint.get()));
    return LinkResources{options_, staging_, pool_, *library,
                         *endpoints_.emplace_back(std::move(endpoint))};
  }

  // Returns whether any endpoint was destroyed.
  bool reap(Endpoint::Clock::time_point now) {
    return std::erase_if(endpoints_, [&](const auto& endpoint) {
             if (!endpoint->finished(now)) return false;
             // Closing it isn't enough while a forked child has a copy.
             epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, endpoint->descriptor(), nullptr);
             return true;
           }) != 0;
  }

  // Negative: until something happens.
  [[nodiscard]] int sleep_ms(Endpoint::Clock::time_point now) const {
    std::optional<std::chrono::milliseconds> least;
    for (const auto& endpoint : endpoints_) {
      if (const auto interval = endpoint->poll_interval(now))
        least = std::min(*interval, least.value_or(*interval));
    }
    return least ? static_cast<int>(least->count()) : -1;
  }

  void poll_descriptors(int timeout_ms) {
    std::array<epoll_event, 64> events;
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), timeout_ms);
    for (int i = 0; i < count; ++i) {
      if (auto* endpoint = static_cast<Endpoint*>(events[i].data.ptr)) {
        if (endpoint->parked()) endpoint->unpark();
      } else {
        eventfd_t ignored = 0;
        eventfd_read(wakeup_.get(), &ignored);
      }
    }
  }

  std::vector<Library> libraries_;
  Options options_;
  std::string locality_;
  // Each outlives those below it.
  std::map<std::string, std::unique_ptr<Backend>> backends_;
  Staging staging_;
  std::deque<LinkMemory> pool_;
  Descriptor epoll_{epoll_create1(EPOLL_CLOEXEC)};
  Descriptor wakeup_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::vector<std::unique_ptr<Endpoint>> endpoints_;
};

}  // namespace

Result<std::unique_ptr<Transport>> make_hub(std::vector<Library> libraries,
                                            const Options& options) {
  KVLANE_ASSERT(options.staging_bytes >= kMinStagingBytes && options.pool.size() <= kMaxRegions);
  auto hub = std::make_unique<Hub>(std::move(libraries), options);
  KVLANE_TRY(hub->start());
  return hub;
}

}  // namespace kvlane::transport
