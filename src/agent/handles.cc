#include "kvlane/handles.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "agent/engine.h"
#include "agent/request_state.h"
#include "core/error.h"

namespace kvlane {

RequestKind Handle::kind() const { return state_->kind; }

std::uint64_t Handle::id() const { return state_->serial; }

const std::string& Handle::request_id() const { return state_->request_id; }

bool Handle::done() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->end.has_value();
}

Result<> Handle::wait(std::optional<double> timeout_seconds) const {
  if (timeout_seconds && std::isnan(*timeout_seconds)) return invalid("timeout_seconds is NaN");
  if (const auto engine = state_->engine.lock(); engine && !done())
    KVLANE_TRY(engine->check_process());
  std::unique_lock lock(state_->mutex);
  const auto has_ended = [&] { return state_->end.has_value(); };
  if (timeout_seconds) {
    // A clock's ticks can't count up to infinity.
    const std::chrono::duration<double> timeout(std::clamp(*timeout_seconds, 0.0, 1e9));
    state_->ended.wait_for(lock, timeout, has_ended);
  } else {
    state_->ended.wait(lock, has_ended);
  }
  if (!state_->end) return Error{ErrorKind::still_running, "the request is still running"};
  return state_->end->outcome;
}

void Handle::cancel(bool wait) const {
  if (const auto engine = state_->engine.lock()) engine->cancel(state_->serial);
  if (wait) std::ignore = this->wait();
}

const std::string& Offer::ticket() const { return state().ticket; }

std::int64_t Pull::bytes() const {
  const std::scoped_lock lock(state().mutex);
  const auto& end = state().end;
  return end ? end->bytes : 0;
}

std::string Pull::transport() const {
  const std::scoped_lock lock(state().mutex);
  const auto& end = state().end;
  return end ? end->route : "";
}

}  // namespace kvlane
