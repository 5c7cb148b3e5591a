#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include <tl/expected.hpp>

namespace kvlane {

enum class ErrorKind : std::uint8_t {
  invalid_argument,  // The call is wrong in itself.
  mismatch,          // Two sides, or a tensor and its shard, disagree on the model or its shape.
  expired,           // The offer is gone: its lease lapsed, it was taken, or prefill restarted.
  cancelled,         // One side gave the request up.
  timed_out,         // The request's own deadline passed.
  peer_lost,         // The peer is unreachable, dead or frozen.
  corrupt,           // A checksum failed, a peer broke the protocol, or a file is damaged.
  denied,            // Not allowed: a wrong secret, an altered ticket, or a forbidden address.
  exhausted,         // A stated limit was reached.
  unsupported,       // Well formed, but not something that this build can do.
  io,                // The operating system or the transport library failed.
  still_running,     // Only from Handle::wait: the request has not ended, and keeps its blocks.
};

// The enumerator's own spelling, such as "peer_lost".
std::string_view name(ErrorKind kind);

// What to do about a hand-off that failed.
enum class Recovery : std::uint8_t {
  retry,      // The fault may pass. Try again; a pull that has run needs a new offer.
  recompute,  // That KV is gone, or isn't what was asked for. Compute it again.
  fix,        // The call or the set-up is wrong, and will fail again.
};

Recovery recovery(ErrorKind kind);
std::string_view name(Recovery recovery);

struct Error {
  ErrorKind kind = ErrorKind::io;
  std::string message{};

  // The same error with "context: " before its message.
  [[nodiscard]] Error within(std::string_view context) const;
};

// A value or an Error. kvlane reports every failure this way; it throws only std::bad_alloc.
template <class T = void>
class [[nodiscard]] Result : public tl::expected<T, Error> {
 public:
  using tl::expected<T, Error>::expected;
  Result(Error error) : tl::expected<T, Error>(tl::unexpect, std::move(error)) {}
};

}  // namespace kvlane
