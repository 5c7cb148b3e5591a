#include "kvlane/handles.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>

#include "agent/agent_core.h"
#include "agent/request_state.h"
#include "core/error.h"
#include "core/log.h"

namespace kvlane {
namespace {

// The request's outcome, or success if `reached` holds before it has one.
template <class Condition>
Result<> wait_until(const RequestState& request, std::condition_variable& signal,
                    std::optional<double> timeout_seconds, Condition reached) {
  if (timeout_seconds && std::isnan(*timeout_seconds)) return invalid("timeout_seconds is NaN");
  if (request.done) return request.end->outcome;
  if (const auto core = request.core.lock()) KVLANE_TRY(core->check_process());
  // A child that is forked meanwhile must never destroy the signal, which would wait for this
  // thread. This copy is never let go of there.
  const auto state = request.shared_from_this();
  std::unique_lock lock(state->mutex);
  const auto is_over = [&] { return state->done || reached(); };
  if (timeout_seconds) {
    // A clock's ticks can't count up to infinity.
    signal.wait_for(lock, std::chrono::duration<double>(std::clamp(*timeout_seconds, 0.0, 1e9)),
                    is_over);
  } else {
    signal.wait(lock, is_over);
  }
  if (!is_over()) return Error{ErrorKind::still_running, "the request is still running"};
  return state->done ? state->end->outcome : Result<>();
}

// The request's lines come before its outcome, since the program may then end with _exit.
Result<> logged(Result<> outcome) {
  if (outcome || outcome.error().kind != ErrorKind::still_running) flush_log();
  return outcome;
}

}  // namespace

std::string_view name(RequestKind kind) {
  return std::array{"offer", "hold", "pull"}.at(static_cast<std::size_t>(kind));
}

RequestKind Handle::kind() const { return state_->kind; }

std::uint64_t Handle::id() const { return state_->serial; }

const std::string& Handle::request_id() const { return state_->request_id; }

bool Handle::done() const { return state_->done; }

Result<> Handle::wait(std::optional<double> timeout_seconds) const {
  return logged(wait_until(*state_, state_->ended, timeout_seconds, [] { return false; }));
}

void Handle::cancel(bool wait) const {
  if (const auto core = state_->core.lock()) core->cancel(state_->serial);
  if (wait) std::ignore = this->wait();
}

const std::string& Offer::ticket() const { return state().ticket; }

Result<> Offer::mark_ready(const Readiness& ready) const {
  const auto core = state().core.lock();
  return core ? core->mark_ready(state().serial, ready) : Result<>();
}

Result<> Pull::wait_layer(std::int64_t layer, std::optional<double> timeout_seconds) const {
  const RequestState& request = state();
  KVLANE_TRY(check_range("layer", layer, 0, request.layers - 1));
  return logged(wait_until(request, request.progressed, timeout_seconds,
                           [&] { return request.arrived[layer]; }));
}

std::int64_t Pull::bytes() const { return done() ? state().end->bytes : 0; }

std::string Pull::transport() const { return done() ? state().end->route : ""; }

}  // namespace kvlane
