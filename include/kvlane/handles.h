#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "kvlane/cache.h"
#include "kvlane/result.h"
#include "kvlane/tensor.h"

namespace kvlane {

enum class RequestKind : std::uint8_t { offer, hold, pull };

// The enumerator's own spelling.
std::string_view name(RequestKind kind);

class AgentCore;
struct RequestState;

// A request that an agent is working on, or has ended. Copies refer to the same request, may be
// used from any thread and may outlive the agent. Dropping them doesn't stop the work.
class Handle {
 public:
  [[nodiscard]] RequestKind kind() const;
  // The same request as an Offer, a Hold or a Pull, if that is its kind.
  template <class Request>
  [[nodiscard]] Result<Request> as() const {
    if (kind() == Request::kKind) return Request(*this);
    return Error{ErrorKind::invalid_argument, "the request is of another kind"};
  }
  // Never reused within the process, unlike request_id, which is only a label.
  [[nodiscard]] std::uint64_t id() const;
  [[nodiscard]] const std::string& request_id() const;

  // True once the request has ended, in any way. The agent no longer touches its blocks.
  [[nodiscard]] bool done() const;
  // The request's outcome, or ErrorKind::still_running if it has not ended within the timeout.
  Result<> wait(std::optional<double> timeout_seconds = {}) const;
  // Ends the request as cancelled, unless it has ended. With `wait`, returns once done() is true.
  void cancel(bool wait = true) const;

  friend bool operator==(const Handle&, const Handle&) = default;

 protected:
  [[nodiscard]] const RequestState& state() const { return *state_; }

 private:
  friend class AgentCore;
  explicit Handle(std::shared_ptr<RequestState> state) : state_(std::move(state)) {}

  std::shared_ptr<RequestState> state_;
};

struct Readiness {
  std::optional<std::int64_t> layer{};       // An index into the cache's layers. Unset: all.
  std::optional<std::int64_t> num_tokens{};  // From token 0. Unset: all that were offered.
  After after{};                             // On a GPU they count as ready only then.
  // For a growing offer: its blocks from token 0, for at least those tokens. Unset: as last given.
  std::optional<BlockTables> blocks{};
};

// Succeeds when every reader has taken the blocks, or needed none of them.
class Offer : public Handle {
 public:
  // What decode needs in order to pull: printable ASCII that JSON doesn't escape.
  [[nodiscard]] const std::string& ticket() const;
  // For an offer that wasn't made ready: those tokens are written, and won't change. News renews
  // the lease. Once the offer has ended, it does nothing.
  Result<> mark_ready(const Readiness& ready = {}) const;

 private:
  friend class Handle;
  static constexpr RequestKind kKind = RequestKind::offer;
  explicit Offer(const Handle& offer) : Handle(offer) {}
};

// Succeeds when a pull of the same tickets takes over. Cancelling it only stops the renewals.
class Hold : public Handle {
 private:
  friend class Handle;
  static constexpr RequestKind kKind = RequestKind::hold;
  explicit Hold(const Handle& hold) : Handle(hold) {}
};

// Succeeds when every requested token has been written and verified.
class Pull : public Handle {
 public:
  // Like wait, but succeeds as soon as that one of the cache's layers is written and verified.
  Result<> wait_layer(std::int64_t layer, std::optional<double> timeout_seconds = {}) const;

  // Once done: the bytes received, and what carried them, such as "ucx tcp/lo".
  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] std::string transport() const;

 private:
  friend class Handle;
  static constexpr RequestKind kKind = RequestKind::pull;
  explicit Pull(const Handle& pull) : Handle(pull) {}
};

}  // namespace kvlane
