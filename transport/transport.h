// Chunks of bytes from one process to another, and reads of another process's pool.
//
// Whatever can take long runs on one thread, that of the set-up loop: opening, connecting and
// destroying a link. In between, a link belongs to the loop that it has joined, and never blocks.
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
#include "device/sharing.h"
#include "kvlane/result.h"
#include "kvlane/tensor.h"
#include "memory/shared_buffer.h"
#include "transport/cards.h"
#include "transport/loop.h"
#include "transport/slot.h"

namespace kvlane::transport {

// Slots are multiples of this, and two CPUs use no other size. Shorter chunks lose speed to signals
// and system calls.
inline constexpr std::size_t kSlotBytes = std::size_t{512} << 10;
// The longest chunk that a library carries, and the longest in a GPU's ring.
inline constexpr std::size_t kMaxSlotBytes = std::size_t{8} << 20;
inline constexpr std::size_t kMaxDeviceSlotBytes = std::size_t{64} << 20;
// A link begins with this many chunks in flight, and has more if its rate and round trip need them.
inline constexpr std::size_t kWindowSlots = 8;
inline constexpr std::size_t kMaxWindowSlots = 4096;
inline constexpr std::size_t kMinStagingBytes = 16 * kSlotBytes;
inline constexpr std::size_t kMaxRegions = 4096;
inline constexpr std::size_t kMaxDevices = 16;

// One piece of the cache's memory.
struct Region {
  std::span<std::byte> bytes;
  // If these are all the bytes of an array from kvlane::allocate.
  std::shared_ptr<const void> owner{};
  SharedBuffer::Address shared{};
};

struct PortRange {
  std::uint16_t first = 0;  // 0: any port.
  std::uint16_t last = 0;
};

struct Options {
  bool loopback_only = true;  // Use no other device, unless `devices` or the environment names one.
  bool shared_memory = true;
  std::size_t staging_bytes = std::size_t{64} << 20;
  std::size_t device_staging_bytes = 0;
  std::vector<std::string> devices{};
  // These count where neither `devices` nor the environment does.
  Cards cards{};
  Home home{};
  bool rdma = true;  // False: leave out the RDMA cards that `devices` doesn't name.
  PortRange ports{};
  std::string provider{};  // libfabric's.

  // The cache, in ascending order and without overlaps. It must outlive the transport.
  std::vector<Region> pool{};
  Gpu* gpu = nullptr;  // That holds it, and that fills and drains the slots.
  bool writable = true;
  bool link_reads = false;  // Registers the pool, so that links can read from it and into it.
};

// What the two ends of a link have agreed on.
struct LinkTerms {
  std::string library{};   // One of Transport::libraries().
  bool same_host = false;  // Their localities are equal.
  bool map = false;        // The receiver may map the sender's pool.
  bool read = false;       // It may read that pool through the link.
  std::size_t card = 0;    // In Transport::cards().
  bool only_card = false;  // All links with this peer take that one.
  std::size_t lane = 0;    // Links with the same number will share a thread.
  bool plain = false;      // The peer is of the first release.
  std::size_t slot_bytes = kSlotBytes;
  // The most chunks that the receiver has not finished with, and the most reads.
  std::size_t window = kWindowSlots;
  bool labelled = false;     // A label travels with its signal. Otherwise it leads its slot.
  bool device_ring = false;  // Both have a GPU on this host.
};

// Called from within the link's loop. They must not stop it.
struct LinkEvents {
  // On the receiver, once for each chunk, in any order. Without a GPU, the slot may be the
  // library's own memory, and must be dropped during the call.
  std::function<void(Slot)> on_chunk{};
  // On the receiver, once the sender has been heard. A plain link never calls it.
  std::function<void()> on_ready{};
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
  virtual void listen(LinkEvents events) = 0;

  // After those, on the loop's thread. From stop on there are no events.
  virtual void start(Loop& loop) = 0;
  virtual void stop() = 0;

  // What really carries the chunks, such as "ucx tcp/lo". Known once one has a slot.
  [[nodiscard]] virtual const std::string& route() const = 0;
};

class Sender : public Link {
 public:
  // Nothing, unless a slot is free and the receiver has room. Once there may be one, the loop's
  // call of progress returns. It has at least kSlotBytes, less a label.
  virtual std::optional<Slot> take() = 0;
  virtual void submit(Slot slot) = 0;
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
  std::size_t piece_bytes = 0;     // The most to read or copy at once.
  Memory memory = Memory::shared;  // Of its mapping.
};

struct Read {
  struct Run {
    std::byte* here;       // In this transport's pool.
    std::uintptr_t there;  // In the peer's.
    std::size_t bytes;
  };

  std::vector<Run> runs{};
  // Exactly once, and only when nothing writes to the runs any more, be that after the link has
  // gone, on the set-up loop.
  std::function<void(const Result<>&)> done{};
};

class Receiver : public Link {
 public:
  // Once, after connect. It maps the pool if it may and can. An error says why neither that nor
  // reads are possible, and leaves the link as it is.
  virtual Result<PeerPool> open_pool() = 0;

  // For a pool that isn't mapped: whether the window has room for a read.
  [[nodiscard]] virtual bool can_read() const = 0;
  virtual void read(Read read) = 0;
};

class Transport {
 public:
  virtual ~Transport() = default;

  // Best first. The first is running; another starts when a link needs it.
  [[nodiscard]] virtual std::vector<std::string> libraries() const = 0;
  // Equal for two transports that may be able to share memory; empty if this one can't.
  [[nodiscard]] virtual const std::string& locality() const = 0;

  // The network devices that links are spread over. There is at least one, which may be nameless.
  [[nodiscard]] virtual const std::vector<Card>& cards() const = 0;
  // The most that a link's terms may have.
  [[nodiscard]] virtual std::size_t slot_bytes() const = 0;
  [[nodiscard]] virtual std::size_t window() const = 0;

  // Someone must run it. The transport's destructor finishes what is left in it.
  virtual Loop& setup_loop() = 0;
  virtual Result<std::unique_ptr<Sender>> open_sender(const LinkTerms& terms) = 0;
  virtual Result<std::unique_ptr<Receiver>> open_receiver(const LinkTerms& terms) = 0;

  // Allocated now, on the host and on the GPU; never more than the options allow. May be read from
  // any thread. Beyond it, a link may have one slot of its own.
  [[nodiscard]] virtual std::size_t staging_bytes() const = 0;
};

// `name` is one of names(), or "auto" for all of them.
Result<std::unique_ptr<Transport>> create(std::string_view name, const Options& options);

// The libraries in this build.
std::vector<std::string_view> names();

// Adds each library's version and devices, the RDMA cards, and the limits that links meet.
void describe(SystemReport& report);

}  // namespace kvlane::transport
