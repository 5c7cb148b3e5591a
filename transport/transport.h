// Chunks of bytes from one process to another, and reads of another process's pool.
//
// A transport, its links and all their callbacks belong to one thread; only wake() is for others.
// tests/transport holds every library to what this file says.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/system_report.h"
#include "kvlane/result.h"
#include "kvlane/tensor.h"
#include "memory/shared_buffer.h"
#include "transport/cards.h"

namespace kvlane::transport {

// The longest chunk. Shorter ones lose speed to signals and system calls.
inline constexpr std::size_t kSlotBytes = std::size_t{512} << 10;
// A link has at most this many chunks that its receiver has not finished with, and as many reads.
inline constexpr std::size_t kWindowSlots = 8;
inline constexpr std::size_t kMinStagingBytes = 16 * kSlotBytes;
inline constexpr std::size_t kMaxRegions = 4096;
inline constexpr std::size_t kMaxDevices = 16;

// One piece of the cache's memory.
struct Region {
  std::span<std::byte> bytes;
  std::shared_ptr<const SharedBuffer> shared{};  // If these are all of its bytes.
};

struct PortRange {
  std::uint16_t first = 0;  // 0: any port.
  std::uint16_t last = 0;
};

struct Options {
  bool loopback_only = true;  // Use no other device, unless `devices` or the environment names one.
  bool shared_memory = true;
  std::size_t staging_bytes = std::size_t{64} << 20;
  std::vector<std::string> devices{};
  Cards
      cards{};  // Of the cache's GPU. They count where neither `devices` nor the environment does.
  PortRange ports{};
  std::string provider{};  // libfabric's.
  std::string host{};      // Where a library takes only one interface, it prefers this address's.

  // The cache, in ascending order and without overlaps. It must outlive the transport.
  std::vector<Region> pool{};
  Device device{};
  bool writable = true;
  bool link_reads = false;  // Registers the pool, so that links can read from it and into it.
};

// What the two ends of a link have agreed on.
struct LinkTerms {
  std::string library{};   // One of Transport::libraries().
  bool same_host = false;  // Their localities are equal.
  bool map = false;        // The receiver may map the sender's pool.
  bool read = false;       // It may read that pool through the link.
};

// Called from within progress(). They must not destroy a link.
struct LinkEvents {
  // On the receiver, once for each chunk, in any order. The bytes are valid during the call only.
  std::function<void(std::span<const std::byte>)> on_chunk{};
  // At most once; no chunk follows it. A transport needn't notice that a peer has died or frozen.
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

  // What really carries the chunks, such as "ucx tcp/lo". Known once one has passed.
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
  [[nodiscard]] virtual bool reads_device_memory() const = 0;
  // If so: try_send for a chunk in that memory. The link holds `keep` until it has let go of it.
  virtual bool try_send_from_device(std::span<const std::byte> chunk,
                                    const std::shared_ptr<const void>& keep) = 0;
};

// The sender's pool, as its receiver reaches it.
struct PeerPool {
  struct Region {
    std::uintptr_t address = 0;  // In the sender's process.
    std::size_t bytes = 0;
    std::byte* mapping = nullptr;  // Valid as long as the link.
  };

  std::vector<Region> regions{};
  bool mapped = false;
  bool hardware = false;  // A device does the link's reads, and not the two CPUs.
  std::string route{};
};

struct Read {
  struct Run {
    std::byte* here;       // In this transport's pool.
    std::uintptr_t there;  // In the peer's.
    std::size_t bytes;
  };

  std::vector<Run> runs{};
  // Exactly once, and only when nothing writes to the runs any more, be that after the link has
  // gone. Without runs it is called at once.
  std::function<void(const Result<>&)> done{};
};

class Receiver : public Link {
 public:
  // Once, after connect. It maps the pool if it may and can. An error says why neither that nor
  // reads are possible, and leaves the link as it is.
  virtual Result<PeerPool> open_pool() = 0;

  // If the window has room, asks `next` for a read of at most so many bytes. From a mapped pool,
  // `next` copies them itself and gives no runs. Returns whether there was a read.
  virtual bool try_read(const std::function<std::optional<Read>(std::size_t)>& next) = 0;
};

class Transport {
 public:
  virtual ~Transport() = default;

  // Best first. The first is running; another starts when a link needs it.
  [[nodiscard]] virtual std::vector<std::string> libraries() const = 0;
  // Equal for two transports that may be able to share memory; empty if this one can't.
  [[nodiscard]] virtual const std::string& locality() const = 0;

  virtual Result<std::unique_ptr<Sender>> open_sender(const LinkTerms& terms,
                                                      const LinkEvents& events) = 0;
  virtual Result<std::unique_ptr<Receiver>> open_receiver(const LinkTerms& terms,
                                                          const LinkEvents& events) = 0;

  // Moves all links on. With `may_sleep`, and once they have been quiet for a moment, it sleeps
  // until one has something to do or wake() is called.
  virtual void progress(bool may_sleep) = 0;
  // Makes the current call of progress return, or else the next.
  virtual void wake() = 0;

  // Allocated now; never more than Options::staging_bytes. May be read from any thread. Beyond it,
  // a link may have one slot of its own.
  [[nodiscard]] virtual std::size_t staging_bytes() const = 0;
};

// `name` is one of names(), or "auto" for all of them.
Result<std::unique_ptr<Transport>> create(std::string_view name, const Options& options);

// The libraries in this build.
std::vector<std::string_view> names();

// Adds each library's version and devices.
void describe(SystemReport& report);

}  // namespace kvlane::transport
