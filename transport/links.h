// The two ends of a link: a window of slots, kept by credits.
//
// On one host the sender writes chunks into a ring that the receiver has mapped, and the library
// carries only the signals. Elsewhere, or if the ring can't be had, it carries the chunks too.
#pragma once

#include <deque>
#include <memory>
#include <string>

#include "transport/endpoint.h"
#include "transport/transport.h"

namespace kvlane::transport {

// All of it outlives the link.
struct LinkResources {
  const Options& options;
  Staging& staging;
  std::deque<LinkMemory>& pool;  // One for each of Options::pool.
  Backend& backend;
  Endpoint& endpoint;
};

// Each closes the endpoint when it is destroyed.
std::unique_ptr<Sender> make_sender(const LinkResources& resources, const LinkTerms& terms,
                                    const LinkEvents& events);
std::unique_ptr<Receiver> make_receiver(const LinkResources& resources, const LinkTerms& terms,
                                        const LinkEvents& events);

// What the two have in common.
template <class Interface>
class LinkEnd : public Interface {
 public:
  LinkEnd(const LinkResources& resources, LinkTerms terms, const LinkEvents& events)
      : resources_(resources), endpoint_(resources.endpoint), terms_(std::move(terms)) {
    endpoint_.listen(
        {.on_signal = [this](const Signal& signal, auto data) { this->on_signal(signal, data); },
         .on_failure = events.on_failure});
  }
  LinkEnd(const LinkEnd&) = delete;
  LinkEnd& operator=(const LinkEnd&) = delete;
  ~LinkEnd() override { endpoint_.close(); }

  [[nodiscard]] const std::string& route() const override { return route_; }

 protected:
  virtual void on_signal(const Signal& signal, std::span<const std::byte> data) = 0;

  // With the first chunk, by when the library has settled on its lanes.
  void learn_route(bool ring) {
    if (!route_.empty()) return;
    traits_ = endpoint_.traits();
    route_ = terms_.library + " " + (ring ? "shared memory" : traits_.route);
  }

  LinkResources resources_;
  Endpoint& endpoint_;
  LinkTerms terms_;
  Endpoint::Traits traits_{};
  std::string route_;
};

}  // namespace kvlane::transport
