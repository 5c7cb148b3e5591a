#include "transport/ucx/links.h"

#include <bit>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "transport/ucx/ring.h"

namespace kvlane::transport::ucx {
namespace {

constexpr std::string_view kRingRoute = "ucx shared memory";

std::size_t window_slots(bool ring) { return ring ? kRingSlots : kWindowSlots; }

bool is_tcp(std::string_view route) { return route.starts_with("ucx tcp/"); }

bool is_rdma(std::string_view route) {
  return route.starts_with("ucx rc_") || route.starts_with("ucx dc_");
}

void log_no_ring(const Error& error) {
  log(LogLevel::warning, "a peer on this host takes a slower path than shared memory: {}",
      error.message);
}

template <class Interface>
class End : public Interface {
 public:
  End(Worker& worker, const LinkEvents& events) : worker_(worker) {
    worker_.listen(
        {.on_signal = [this](const Signal& signal, auto data) { this->on_signal(signal, data); },
         .on_failure = events.on_failure});
  }
  End(const End&) = delete;
  End& operator=(const End&) = delete;
  ~End() override { worker_.close(); }

  [[nodiscard]] const std::string& route() const override { return route_; }

 protected:
  virtual void on_signal(const Signal& signal, std::span<const std::byte> data) = 0;

  Worker& worker_;
  std::string route_;
};

class UcxSender final : public End<Sender> {
 public:
  UcxSender(Worker& worker, std::unique_ptr<Ring> ring, const LinkEvents& events)
      : End(worker, events), ring_(std::move(ring)) {}

  [[nodiscard]] std::string address() const override {
    LinkAddress address = worker_.address();
    if (ring_) address.ring = ring_->address();
    return address.encode();
  }

  Result<> connect(std::string_view peer_address) override {
    KVLANE_ASSIGN(const LinkAddress address, LinkAddress::decode(peer_address));
    return worker_.connect(address);
  }

  bool try_send(const std::function<std::size_t(const Slot&)>& fill) override {
    return in_free_slot([&] {
      // TCP can only emulate a fetch, at the price of a round trip and a copy.
      if (!ring_) return worker_.send({Signal::Type::chunk, next_slot_}, is_tcp(route_), fill);
      const std::size_t bytes = fill({{ring_->slot(next_slot_), kSlotBytes}, true});
      if (bytes != 0)
        worker_.send({Signal::Type::ring, next_slot_, static_cast<std::uint32_t>(bytes)});
      return bytes != 0;
    });
  }

  // On any other link UCX would go through the host too, and wait for each copy.
  [[nodiscard]] bool reads_device_memory() const override {
    return is_rdma(route_) && worker_.has_gpu_direct();
  }

  bool try_send_from_device(std::span<const std::byte> chunk,
                            const std::shared_ptr<const void>& keep) override {
    return in_free_slot([&] {
      worker_.send_from_device({Signal::Type::chunk, next_slot_}, chunk, keep);
      return true;
    });
  }

 private:
  template <class Send>
  bool in_free_slot(Send send) {
    if (free_slots_ == 0 || !worker_.usable()) return false;
    if (route_.empty()) route_ = ring_ ? kRingRoute : worker_.route();
    while ((free_slots_ >> next_slot_ & 1) == 0) next_slot_ = (next_slot_ + 1) % kWindowSlots;
    if (!send()) return false;
    free_slots_ &= ~(1U << next_slot_);
    next_slot_ = (next_slot_ + 1) % kWindowSlots;
    return true;
  }

  [[nodiscard]] std::uint32_t all_slots() const { return (1U << window_slots(!!ring_)) - 1; }

  void on_signal(const Signal& signal, std::span<const std::byte> /*data*/) override {
    if (signal.type == Signal::Type::attach) {
      if (signal.value == 0) ring_.reset();
      free_slots_ = all_slots();
    } else if (signal.type == Signal::Type::credit) {
      free_slots_ |= signal.value & all_slots();
    }
  }

  std::unique_ptr<Ring> ring_;
  std::uint32_t free_slots_ = 0;
  std::uint32_t next_slot_ = 0;
};

class UcxReceiver final : public End<Link> {
 public:
  UcxReceiver(Worker& worker, const LinkEvents& events)
      : End(worker, events), on_chunk_(events.on_chunk) {}

  [[nodiscard]] std::string address() const override { return worker_.address().encode(); }

  Result<> connect(std::string_view peer_address) override {
    KVLANE_ASSIGN(const LinkAddress address, LinkAddress::decode(peer_address));
    KVLANE_TRY(worker_.connect(address));
    if (address.ring.segment >= 0) {
      if (auto ring = map_ring(address.ring)) {
        ring_ = std::move(*ring);
      } else {
        log_no_ring(ring.error());
      }
    }
    // UCX would abort on the first segment.
    const std::uint32_t room = worker_.address().settings.tcp_receive_bytes;
    if (!ring_ && address.settings.tcp_send_bytes > room && is_tcp(worker_.route())) {
      return fail(ErrorKind::mismatch,
                  "UCX_TCP_TX_SEG_SIZE is {} on prefill and UCX_TCP_RX_SEG_SIZE only {} on decode; "
                  "set them alike on both, or on neither",
                  address.settings.tcp_send_bytes, room);
    }
    worker_.send({.type = Signal::Type::attach, .value = ring_ ? 1U : 0U});
    return {};
  }

 private:
  void on_signal(const Signal& signal, std::span<const std::byte> data) override {
    const bool in_ring = signal.type == Signal::Type::ring;
    if (!in_ring && signal.type != Signal::Type::chunk) return;
    if (!worker_.usable() || signal.slot >= window_slots(in_ring) || in_ring != ring_.has_value() ||
        signal.value > kSlotBytes) {
      worker_.fail(fail(ErrorKind::corrupt, "the peer sent a chunk outside its window"));
      return;
    }
    if (route_.empty()) route_ = ring_ ? kRingRoute : worker_.route();
    on_chunk_(
        ring_ ? std::span<const std::byte>(ring_->data() + signal.slot * kSlotBytes, signal.value)
              : data);

    // Over a network a credit costs a system call on each side, so they go back in batches. The
    // sender always has the other half of the window.
    owed_slots_ |= 1U << signal.slot;
    if (ring_ || std::cmp_greater_equal(std::popcount(owed_slots_), kWindowSlots / 2)) {
      worker_.send({.type = Signal::Type::credit, .value = std::exchange(owed_slots_, 0)});
    }
  }

  std::function<void(std::span<const std::byte>)> on_chunk_;
  std::optional<SharedBuffer> ring_;
  std::uint32_t owed_slots_ = 0;
};

}  // namespace

std::unique_ptr<Sender> make_sender(Context& context, Worker& worker, bool same_host,
                                    const LinkEvents& events) {
  std::unique_ptr<Ring> ring;
  if (same_host) {
    if (auto allocated = Ring::allocate(context)) {
      ring = std::move(*allocated);
    } else {
      log_no_ring(allocated.error());
    }
  }
  return std::make_unique<UcxSender>(worker, std::move(ring), events);
}

std::unique_ptr<Link> make_receiver(Worker& worker, const LinkEvents& events) {
  return std::make_unique<UcxReceiver>(worker, events);
}

}  // namespace kvlane::transport::ucx
