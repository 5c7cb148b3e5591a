// Chunks of bytes from one process to another.
//
// A transport, its links and all their callbacks belong to one thread; only wake() is for others.
// tests/transport/conformance_test.cc holds every transport to what this file says.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kvlane/result.h"
#include "kvlane/system.h"

namespace kvlane::transport {

// The longest chunk. Shorter ones lose speed to signals and system calls.
inline constexpr std::size_t kSlotBytes = std::size_t{512} << 10;
// A link has at most this many chunks that its receiver has not finished with.
inline constexpr std::size_t kWindowSlots = 8;
inline constexpr std::size_t kMinStagingBytes = 16 * kSlotBytes;

struct Options {
  bool loopback_only = true;  // Use no other network device, unless the environment names one.
  bool shared_memory = true;
  std::size_t staging_bytes = std::size_t{64} << 20;
};

// Called from within progress(). They must not destroy a link.
struct LinkEvents {
  // On the receiver, once for each chunk, in any order. The bytes are valid during the call only.
  std::function<void(std::span<const std::byte>)> on_chunk{};
  // At most once; nothing follows it. A transport needn't notice that a peer has died or frozen.
  std::function<void(const Error&)> on_failure{};
};

// One end of a one-way path. Links share no queue, so a stalled or dead peer holds up no other.
// A link is destroyed before its transport, which takes back its slots once they are idle.
class Link {
 public:
  virtual ~Link() = default;

  // The ends swap addresses by other means, and each calls connect, in either order.
  [[nodiscard]] virtual std::string address() const = 0;
  virtual Result<> connect(std::string_view peer_address) = 0;

  // What really carries the bytes, such as "ucx tcp/lo". Known once a chunk has passed.
  [[nodiscard]] virtual const std::string& route() const = 0;
};

struct Slot {
  std::span<std::byte> bytes;  // kSlotBytes of them, aligned to a cache line.
  bool shared = false;         // The peer will read it in place, so this core never will.
};

class Sender : public Link {
 public:
  // If a slot is free and the receiver has room, has `fill` write a chunk into the slot, and sends
  // as many bytes as it returns, which may be none. Returns whether a chunk was sent.
  virtual bool try_send(const std::function<std::size_t(const Slot&)>& fill) = 0;

  // Whether the link reads a GPU's memory by itself. It may become true once the link is up.
  [[nodiscard]] virtual bool reads_device_memory() const { return false; }
  // If so: try_send for a chunk in that memory. The link holds `keep` until it has let go of it.
  virtual bool try_send_from_device(std::span<const std::byte> /*chunk*/,
                                    const std::shared_ptr<const void>& /*keep*/) {
    return false;
  }
};

class Transport {
 public:
  virtual ~Transport() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  // Equal for two transports that may be able to share memory; empty if this one can't.
  [[nodiscard]] virtual const std::string& locality() const = 0;

  virtual Result<std::unique_ptr<Sender>> open_sender(std::string_view peer_locality,
                                                      const LinkEvents& events) = 0;
  virtual Result<std::unique_ptr<Link>> open_receiver(const LinkEvents& events) = 0;

  // Moves all links on. With `may_sleep`, and once they have been quiet for a moment, it sleeps
  // until one has something to do or wake() is called.
  virtual void progress(bool may_sleep) = 0;
  // Makes the current call of progress return, or else the next.
  virtual void wake() = 0;

  // Allocated now; never more than Options::staging_bytes. May be read from any thread. Beyond it,
  // a link may have one slot of its own.
  [[nodiscard]] virtual std::size_t staging_bytes() const = 0;
};

// `name` is one of names(), or "auto".
Result<std::unique_ptr<Transport>> create(std::string_view name, const Options& options);

// The transports in this build, best first.
std::vector<std::string_view> names();

// Adds each transport's library and devices.
void describe(SystemReport& report);

}  // namespace kvlane::transport
