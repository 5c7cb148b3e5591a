// Putting kvlane's work after the caller's. Without a GPU, `after` must name nothing.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "device/gpu.h"

namespace kvlane {

// Returns once that work is done.
Result<> wait_for(Gpu* gpu, const After& after);

// Turns an `after` into an event of our own, so that the caller may reuse or destroy theirs.
//
// A stream gets an event, and an event that is done needs none. CUDA can copy any other event only
// through a stream that waits for it, here called a relay. Streams share a few hardware queues, and
// a waiting stream may hold up its queue. So marks that would wait for each other anyway share one
// relay: those of one event, and those of one series.
class Marker {
 public:
  // Null without a GPU. The caller acts on the marks of a `series` in their order. For any thread.
  Result<SharedEvent> mark(Gpu* gpu, const After& after, std::optional<std::uint64_t> series = {});

 private:
  struct Relay {
    std::unique_ptr<Stream> stream;
    SharedEvent end{};  // Behind all its waits.
    void* last_event = nullptr;
    std::set<std::uint64_t> series{};
  };

  Result<Relay*> choose_relay(Gpu& gpu, void* event, std::optional<std::uint64_t> series);

  std::mutex mutex_;
  std::list<Relay> relays_;
};

}  // namespace kvlane
