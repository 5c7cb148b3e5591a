// The two ends of a link: a window of slots, kept by credits.
//
// On one host the sender writes chunks into a ring that the receiver has mapped, in a GPU's memory
// or in the host's, and the library carries only the signals. Elsewhere, or if no ring can be had,
// it carries the chunks too, until a link over TCP has got a bypass.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/log.h"
#include "transport/bypass.h"
#include "transport/endpoint.h"
#include "transport/transport.h"

namespace kvlane::transport {

// The agent's cache. It outlives all links.
struct CachePool {
  std::deque<LinkMemory> regions{};  // One for each of Options::pool.
  Result<std::unique_ptr<Export>> exported = Error{ErrorKind::denied, "it isn't allowed"};
};

struct LinkResources {
  const Options& options;
  Staging& staging;
  CachePool& pool;
  Loop& setup_loop;
  std::unique_ptr<Endpoint> endpoint;
};

std::unique_ptr<Sender> make_sender(LinkResources resources, const LinkTerms& terms);
std::unique_ptr<Receiver> make_receiver(LinkResources resources, const LinkTerms& terms);

// What the two have in common.
template <class Interface, class BypassEnd>
class LinkEnd : public Interface, protected Slot::Lender {
 public:
  LinkEnd(LinkResources resources, LinkTerms terms)
      : resources_(std::move(resources)),
        endpoint_(*resources_.endpoint),
        terms_(std::move(terms)) {}
  LinkEnd(const LinkEnd&) = delete;
  LinkEnd& operator=(const LinkEnd&) = delete;
  ~LinkEnd() override {
    buffers_.clear();
    LinkEnd::stop();
    resources_.setup_loop.retire(std::move(resources_.endpoint));
  }

  void listen(LinkEvents events) override { events_ = std::move(events); }
  void start(Loop& loop) override {
    loop_ = &loop;
    endpoint_.start(loop, {.on_signal = std::bind_front(&LinkEnd::on_signal, this),
                           .on_failure = events_.on_failure});
  }
  void stop() override {
    endpoint_.stop();
    if (bypass_) bypass_->stop();
  }

  [[nodiscard]] const std::string& route() const override { return route_; }

 protected:
  virtual void on_signal(const Signal& signal, std::span<std::byte> data,
                         std::optional<Buffer> buffer) = 0;

  // With the first chunk, which shows where the slots are.
  void learn_route(Memory memory, bool in_ring) {
    if (!route_.empty()) return;
    traits_ = endpoint_.traits();
    const bool on_device = memory >= Memory::device;
    route_ = terms_.library + " ";
    if (in_ring) {
      route_ += on_device ? "device memory" : "shared memory";
    } else {
      route_ += traits_.route + (on_device ? " gpudirect" : "");
    }
  }

  [[nodiscard]] bool may_bypass() const {
    return !terms_.labelled && endpoint_.traits().route.starts_with("tcp/");
  }

  // `open` runs on the set-up loop. If it fails, the library goes on carrying the chunks.
  void open_bypass(std::function<Result<std::unique_ptr<BypassEnd>>()> open,
                   std::function<void()> then) {
    endpoint_.off_loop([this, open = std::move(open), then = std::move(then)] {
      opened_bypass_ = open();
      return [this, then] {
        if (!opened_bypass_)
          return log(LogLevel::debug, "a link gets no bypass: {}", opened_bypass_.error().message);
        bypass_ = std::move(*opened_bypass_);
        bypass_->start(*loop_);
        then();
      };
    });
  }
  [[nodiscard]] bool has_bypass() const { return bypass_ && bypass_->connected(); }

  // Unless it is labelled, a slot begins with its label.
  [[nodiscard]] std::size_t label_bytes() const { return terms_.labelled ? 0 : sizeof(Label); }

  LinkResources resources_;
  Endpoint& endpoint_;
  LinkTerms terms_;
  LinkEvents events_;
  Endpoint::Traits traits_{};
  std::string route_;
  Loop* loop_ = nullptr;
  Result<std::unique_ptr<BypassEnd>> opened_bypass_;  // On its way from the set-up loop.
  std::unique_ptr<BypassEnd> bypass_;
  // By their places in the window.
  std::vector<std::optional<Buffer>> buffers_ = std::vector<std::optional<Buffer>>(terms_.window);
};

}  // namespace kvlane::transport
