#include "device/after.h"

#include <algorithm>

#include "core/error.h"

namespace kvlane {
namespace {

// A mark that waits for nothing still keeps its place among the others.
class Past final : public Event {
 public:
  Result<bool> done() override { return true; }
  Result<> wait() override { return {}; }
  void* handle() override { return nullptr; }
};

Result<> check_names_nothing(const After& after) {
  if (after.stream == nullptr && after.event == nullptr) return {};
  return invalid("`after` is for GPU memory, and this is the host's; wait for that work first");
}

// If `after` names an event, the result is the caller's own.
Result<SharedEvent> event_of(Gpu& gpu, const After& after) {
  if (after.event != nullptr) return gpu.borrow_event(after.event);
  KVLANE_ASSIGN(const auto stream, gpu.borrow_stream(after.stream));
  return stream->record();
}

}  // namespace

Result<> wait_for(Gpu* gpu, const After& after) {
  if (gpu == nullptr) return check_names_nothing(after);
  KVLANE_ASSIGN(const auto visit, Gpu::visit(gpu));
  KVLANE_ASSIGN(const SharedEvent event, event_of(*gpu, after));
  return event->wait();
}

Result<SharedEvent> Marker::mark(Gpu* gpu, const After& after,
                                 std::optional<std::uint64_t> series) {
  if (gpu == nullptr) {
    KVLANE_TRY(check_names_nothing(after));
    return SharedEvent();
  }
  KVLANE_ASSIGN(const auto visit, Gpu::visit(gpu));
  KVLANE_ASSIGN(SharedEvent event, event_of(*gpu, after));
  if (after.event == nullptr) return event;
  KVLANE_ASSIGN(const bool done, event->done());
  if (done) return std::make_shared<Past>();

  const std::scoped_lock lock(mutex_);
  KVLANE_ASSIGN(Relay* const relay, choose_relay(*gpu, after.event, series));
  KVLANE_TRY(relay->stream->wait_for(after.event));
  KVLANE_ASSIGN(relay->end, relay->stream->record());
  relay->last_event = after.event;
  if (series) relay->series.insert(*series);
  return relay->end;
}

Result<Marker::Relay*> Marker::choose_relay(Gpu& gpu, void* event,
                                            std::optional<std::uint64_t> series) {
  std::erase_if(relays_,
                [](const Relay& old) { return !old.end || old.end->done().value_or(true); });
  const auto found = std::ranges::find_if(relays_, [&](const Relay& relay) {
    return relay.last_event == event || (series && relay.series.contains(*series));
  });
  if (found != relays_.end()) return &*found;
  KVLANE_ASSIGN(auto stream, gpu.make_ordinary_stream());
  return &relays_.emplace_back(Relay{std::move(stream)});
}

}  // namespace kvlane
