// The end of a link that takes chunks, or reads the other end's pool.
#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/random.h"
#include "transport/links.h"
#include "transport/pool_reach.h"
#include "transport/ring.h"
#include "transport/window.h"

namespace kvlane::transport {
namespace {

class LinkReceiver final : public LinkEnd<Receiver, BypassReceiver> {
 public:
  using LinkEnd::LinkEnd;

  [[nodiscard]] std::string address() const override {
    return LinkDescription{.endpoint = endpoint_.address(), .bypass_token = bypass_token_}.encode();
  }

  Result<> connect(std::string_view peer_address) override {
    KVLANE_ASSIGN(peer_, LinkDescription::decode(peer_address));
    KVLANE_TRY(endpoint_.connect(peer_.endpoint));
    if (terms_.device_ring) map_device_ring();
    if (!device_ring_ && terms_.same_host && peer_.ring.slots != 0) map_ring();
    Endpoint::Traits traits = endpoint_.traits();
    // UCX aborts on a read that the kernel forbids.
    const bool can_fetch = !traits.cma || peer_.process.check_readable();
    if (!can_fetch) attach_ |= Signal::kCannotFetch;
    // A sender that had hoped for its GPU's ring may still have the library carry some chunks.
    if (ring_ && !terms_.device_ring) return {};

    KVLANE_TRY(endpoint_.check_peer_can_send_chunks());
    const bool pushed = !traits.lends && (!can_fetch || (traits.pushes && !terms_.labelled));
    if (pushed && resources_.options.gpu == nullptr) return {};
    traits.hardware &= !pushed;
    KVLANE_ASSIGN(const auto supply, endpoint_.find_supply(traits));
    endpoint_.supply_from(supply);
    return {};
  }

  Result<PeerPool> open_pool() override {
    if (peer_.pool.empty()) return fail(ErrorKind::denied, "the peer doesn't expose its cache");
    auto pool = terms_.map ? within("the peer's cache", reach_.map())
                           : Error{ErrorKind::denied, "it wasn't agreed on"};
    // A ring on the GPU is faster than reads through a card would be.
    if (pool || !terms_.read || device_ring_) return pool;
    if (terms_.map) log(LogLevel::warning, "{}", pool.error().message);
    return reach_.add_keys(terms_);
  }

  void start(Loop& loop) override {
    LinkEnd::start(loop);
    endpoint_.send({.type = Signal::Type::attach, .value = attach_});
  }

  [[nodiscard]] bool can_read() const override {
    return endpoint_.usable() && endpoint_.reads() < read_window_->size();
  }

  void read(Read read) override {
    endpoint_.read(reach_.split(read.runs),
                   [window = read_window_, mark = read_window_->sent(Window::Clock::now()),
                    done = std::move(read.done)](const Result<>& outcome) {
                     window->delivered(Window::Clock::now(), mark);
                     done(outcome);
                   });
  }

 private:
  void map_device_ring() {
    auto opened = open_offer(*resources_.options.gpu, peer_.device_ring, 1);
    if (!opened) return log_fallback("its GPU's memory", opened.error());
    device_ring_ = std::move(*opened);
    attach_ |= Signal::kMappedDeviceRing;
  }

  void map_ring() {
    auto ring = Ring::map(peer_.ring, resources_.options.gpu);
    if (!ring) return log_fallback("shared memory", ring.error());
    ring_ = std::move(*ring);
    attach_ |= Signal::kMappedRing;
  }

  // The room that the signal's chunk begins, which is empty if there is no such place.
  [[nodiscard]] std::pair<std::span<std::byte>, Memory> find_in_ring(const Signal& signal) const {
    if (signal.type != Signal::Type::device_ring) {
      if (!ring_ || signal.slot >= peer_.ring.slots) return {};
      return {ring_->slot(signal.slot), Memory::shared};
    }
    const std::size_t offset = std::size_t{signal.offset_kib} << 10;
    if (!device_ring_ || offset > device_ring_->pieces()[0].bytes.size()) return {};
    return {device_ring_->pieces()[0].bytes.subspan(offset), memory_of(*device_ring_)};
  }

  void call_bypass(const Signal& invitation) {
    if (std::exchange(invited_, true) || !may_bypass()) return;
    const auto on_chunk = [this](const Signal& signal, std::span<std::byte> chunk) {
      on_signal(signal, chunk, std::nullopt);
    };
    open_bypass(
        [this, invitation, on_chunk, route = endpoint_.traits().route] {
          return BypassReceiver::open(endpoint_, route, bypass_token_, invitation, on_chunk);
        },
        [] {});
  }

  void on_signal(const Signal& signal, std::span<std::byte> data,
                 std::optional<Buffer> buffer) override {
    if (signal.type == Signal::Type::ready && events_.on_ready) return events_.on_ready();
    if (signal.type == Signal::Type::bypass) return call_bypass(signal);
    const bool in_ring = !signal.has_chunk();
    if (in_ring && signal.type != Signal::Type::ring && !signal.is_labelled()) return;
    const auto [room, memory] =
        in_ring ? find_in_ring(signal)
                : std::pair(data, buffer ? buffer->lease.pool().kind() : Memory::host);
    if (signal.slot >= terms_.window || lent_slots_[signal.slot] ||
        signal.is_labelled() != terms_.labelled || signal.value > room.size() ||
        signal.value <= label_bytes()) {
      return endpoint_.fail({ErrorKind::corrupt, "the peer sent a chunk outside its window"});
    }
    learn_route(memory, in_ring);
    lent_slots_[signal.slot] = true;
    buffers_[signal.slot] = std::move(buffer);
    Slot slot(*this, signal.slot, room.first(signal.value).subspan(label_bytes()), memory);
    slot.label = signal.label;
    std::ranges::copy(room.first(label_bytes()), slot.label.begin());
    events_.on_chunk(std::move(slot));
  }

  // Over a network a credit costs a system call on each side, so those of short chunks go back in
  // batches unless they free memory. The sender always has the other half of its least window.
  void take_back(std::uint32_t index) override {
    buffers_[index].reset();
    lent_slots_[index] = false;
    owed_slots_[index / Signal::kSlotsPerCredit] |= 1U << index % Signal::kSlotsPerCredit;
    const std::size_t least_window = has_bypass() ? Bypass::kSlots : kWindowSlots;
    if (!ring_ && !traits_.lends && !terms_.labelled && ++batch_ < least_window / 2) return;
    batch_ = 0;
    for (const auto& [word, bits] : std::exchange(owed_slots_, {}))
      endpoint_.send({Signal::Type::credit, word, bits});
  }

  LinkDescription peer_;
  PoolReach reach_{resources_, peer_};
  std::unique_ptr<Ring> ring_;
  std::unique_ptr<Import> device_ring_;
  std::uint32_t attach_ = 0;
  std::uint64_t bypass_token_ = terms_.plain ? 0 : secure_random() | 1;
  bool invited_ = false;
  std::vector<bool> lent_slots_ = std::vector<bool>(terms_.window);
  std::map<std::uint32_t, std::uint32_t> owed_slots_;  // As a credit's `slot` and `value`.
  std::size_t batch_ = 0;
  // Reads may outlast the link.
  std::shared_ptr<Window> read_window_ = std::make_shared<Window>(terms_.window);
};

}  // namespace

std::unique_ptr<Receiver> make_receiver(LinkResources resources, const LinkTerms& terms) {
  return std::make_unique<LinkReceiver>(std::move(resources), terms);
}

}  // namespace kvlane::transport
