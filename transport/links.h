// The two ends of a link: a window of slots, kept by credits.
//
// On one host the sender writes chunks into a ring that the receiver has mapped, in a GPU's memory
// or in the host's, and the library carries only the signals. Elsewhere, or if no ring can be had,
// it carries the chunks too.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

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
template <class Interface>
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
    endpoint_.stop();
    resources_.setup_loop.retire(std::move(resources_.endpoint));
  }

  void listen(LinkEvents events) override { events_ = std::move(events); }
  void start(Loop& loop) override {
    endpoint_.start(loop, {.on_signal = std::bind_front(&LinkEnd::on_signal, this),
                           .on_failure = events_.on_failure});
  }
  void stop() override { endpoint_.stop(); }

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

  // Unless it is labelled, a slot begins with its label.
  [[nodiscard]] std::size_t label_bytes() const { return terms_.labelled ? 0 : sizeof(Label); }

  LinkResources resources_;
  Endpoint& endpoint_;
  LinkTerms terms_;
  LinkEvents events_;
  Endpoint::Traits traits_{};
  std::string route_;
  // By their places in the window.
  std::vector<std::optional<Buffer>> buffers_ = std::vector<std::optional<Buffer>>(terms_.window);
};

}  // namespace kvlane::transport
