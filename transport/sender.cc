// The end of a link that has the KV.
#include "core/error.h"
#include "transport/links.h"
#include "transport/ring.h"

namespace kvlane::transport {
namespace {

class LinkSender final : public LinkEnd<Sender> {
 public:
  LinkSender(const LinkResources& resources, const LinkTerms& terms, const LinkEvents& events)
      : LinkEnd(resources, terms, events),
        address_{.endpoint = endpoint_.address(), .process = ProcessProbe::of_this_process()} {
    if (terms.same_host) add_ring();
    if (terms.map || terms.read) add_pool();
  }

  [[nodiscard]] std::string address() const override { return address_.encode(); }

  Result<> connect(std::string_view peer_address) override {
    KVLANE_ASSIGN(const LinkDescription address, LinkDescription::decode(peer_address));
    return endpoint_.connect(address.endpoint);
  }

  bool try_send(const std::function<std::size_t(const Slot&)>& fill) override {
    return in_free_slot([&] {
      if (!ring_) return endpoint_.send_chunk(next_slot_, push_, fill);
      const auto bytes = static_cast<std::uint32_t>(
          fill({ring_->memory().bytes().subspan(next_slot_ * kSlotBytes, kSlotBytes), true}));
      if (bytes != 0) endpoint_.send({Signal::Type::ring, next_slot_, bytes});
      return bytes != 0;
    });
  }

  // On any other link the library would go through the host too, and wait for each copy.
  [[nodiscard]] bool reads_device_memory() const override {
    return !ring_ && traits_.device_memory;
  }

  bool try_send_from_device(std::span<const std::byte> chunk,
                            const std::shared_ptr<const void>& keep) override {
    return in_free_slot([&] {
      endpoint_.send_from_device(next_slot_, chunk, resources_.options.device, keep);
      return true;
    });
  }

 private:
  void add_ring() {
    auto ring = Ring::allocate(resources_.staging);
    if (!ring) return log_no_ring(ring.error());
    ring_ = std::move(*ring);
    address_.ring = ring_->memory().address();
    address_.ring_slots = ring_->slots();
  }

  void add_pool() {
    for (std::size_t i = 0; const auto& [bytes, shared] : resources_.options.pool) {
      LinkDescription::Region& region = address_.pool.emplace_back(
          LinkDescription::Region{reinterpret_cast<std::uintptr_t>(bytes.data()), bytes.size()});
      if (terms_.map && shared) region.shared = shared->address();
      if (!terms_.read || !address_.no_keys.empty()) continue;
      auto key = endpoint_.key_of(resources_.pool[i++]);
      (key ? region.key : address_.no_keys) = key ? std::move(*key) : key.error().message;
    }
  }

  template <class Send>
  bool in_free_slot(Send send) {
    if (free_slots_ == 0 || !endpoint_.usable()) return false;
    learn_route(!!ring_);
    while ((free_slots_ >> next_slot_ & 1) == 0) next_slot_ = (next_slot_ + 1) % kWindowSlots;
    if (!send()) return false;
    free_slots_ &= ~(1U << next_slot_);
    next_slot_ = (next_slot_ + 1) % kWindowSlots;
    return true;
  }

  [[nodiscard]] std::uint32_t all_slots() const {
    return (1U << (ring_ ? ring_->slots() : kWindowSlots)) - 1;
  }

  void on_signal(const Signal& signal, std::span<const std::byte> /*data*/) override {
    if (signal.type == Signal::Type::attach && !std::exchange(attached_, true)) {
      if ((signal.value & Signal::kMappedRing) == 0) ring_.reset();
      push_ = (signal.value & Signal::kCannotFetch) != 0;
      free_slots_ = all_slots();
    } else if (signal.type == Signal::Type::credit) {
      free_slots_ |= signal.value & all_slots();
    }
  }

  LinkDescription address_;
  std::unique_ptr<Ring> ring_;
  bool attached_ = false;
  bool push_ = false;
  std::uint32_t free_slots_ = 0;
  std::uint32_t next_slot_ = 0;
};

}  // namespace

std::unique_ptr<Sender> make_sender(const LinkResources& resources, const LinkTerms& terms,
                                    const LinkEvents& events) {
  return std::make_unique<LinkSender>(resources, terms, events);
}

}  // namespace kvlane::transport
