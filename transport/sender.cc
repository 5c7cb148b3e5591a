// The end of a link that has the KV.
#include <algorithm>

#include "core/error.h"
#include "transport/links.h"
#include "transport/ring.h"
#include "transport/window.h"

namespace kvlane::transport {
namespace {

// A link gets a bypass once it has sent this much, so that the many idle ones cost no more.
constexpr std::size_t kBusyBytes = 16 * kSlotBytes;

class LinkSender final : public LinkEnd<Sender, BypassSender> {
 public:
  LinkSender(LinkResources resources, const LinkTerms& terms)
      : LinkEnd(std::move(resources), terms),
        address_{.endpoint = endpoint_.address(), .process = ProcessProbe::of_this_process()} {
    if (terms.device_ring) offer_device_ring();
    if (terms.same_host) offer_ring();
    if (terms.map || terms.read) offer_pool();
  }

  [[nodiscard]] std::string address() const override { return address_.encode(); }

  Result<> connect(std::string_view peer_address) override {
    KVLANE_ASSIGN(const LinkDescription address, LinkDescription::decode(peer_address));
    // With a range of ports, each link has only one of them.
    if (resources_.options.ports.first == 0) bypass_token_ = address.bypass_token;
    return endpoint_.connect(address.endpoint);
  }

  std::optional<Slot> take() override {
    if (free_slots_.empty() || sent_.size() - free_slots_.size() >= window_.size() ||
        !endpoint_.usable())
      return std::nullopt;
    const auto chosen = choose_free_slot();
    if (chosen == free_slots_.end()) return std::nullopt;
    const std::uint32_t index = *chosen;
    std::optional<Buffer>& buffer = buffers_[index];
    if (!in_ring_ && !is_of_bypass(index)) {
      buffer = endpoint_.take_buffer(kSlotBytes, longest_);
      if (!buffer) return std::nullopt;
    }
    const Memory memory = buffer ? buffer->lease.pool().kind() : Memory::shared;
    learn_route(memory, !buffer || buffer->enrolled == nullptr);
    free_slots_.erase(chosen);
    return Slot(*this, index, room_of(index).subspan(label_bytes()), memory);
  }

  void submit(Slot slot) override {
    const std::uint32_t index = slot.release();
    sent_[index] = window_.sent(Window::Clock::now());
    if (!terms_.labelled) std::ranges::copy(slot.label, room_of(index).begin());
    Signal signal{.slot = index,
                  .value = static_cast<std::uint32_t>(label_bytes() + slot.bytes.size()),
                  .label = slot.label};
    std::optional<Buffer>& buffer = buffers_[index];
    if (in_ring_) {
      signal.type = terms_.labelled ? Signal::Type::labelled_ring : Signal::Type::ring;
    } else if (!buffer) {
      signal.type = Signal::Type::chunk;
      return bypass_->send(signal);
    } else if (buffer->enrolled == nullptr) {
      signal.type = Signal::Type::device_ring;
      signal.offset_kib = static_cast<std::uint32_t>(buffer->lease.offset() >> 10);
    } else {
      signal.type = terms_.labelled ? Signal::Type::labelled_chunk : Signal::Type::chunk;
      carried_bytes_ += signal.value;
      if (carried_bytes_ >= kBusyBytes) offer_bypass();
      return endpoint_.send_chunk(signal, *std::exchange(buffer, std::nullopt), push_);
    }
    endpoint_.send(signal);
  }

 private:
  [[nodiscard]] bool is_of_bypass(std::uint32_t index) const {
    return has_bypass() && index < Bypass::kSlots;
  }

  // Where the bypass's slots are too few for the round trip, the library carries the rest.
  std::deque<std::uint32_t>::iterator choose_free_slot() {
    if (!has_bypass()) return free_slots_.begin();
    const auto own = std::ranges::find_if(free_slots_, [&](auto at) { return is_of_bypass(at); });
    return own == free_slots_.end() && window_.wanted() > Bypass::kSlots ? free_slots_.begin()
                                                                         : own;
  }

  void offer_bypass() {
    const std::uint64_t token = std::exchange(bypass_token_, 0);
    if (token == 0 || !may_bypass()) return;
    open_bypass(
        [this, token, route = traits_.route] {
          return BypassSender::open(endpoint_, route, token, resources_.staging);
        },
        [this] { endpoint_.send(bypass_->invitation()); });
  }

  void offer_device_ring() {
    const auto ring = resources_.staging.device_ring();
    if (!ring) {
      address_.device_ring.why_not = ring.error().message;
      return;
    }
    device_ring_ = ring->first;
    address_.device_ring.address = ring->second->address();
  }

  // Beside a ring on the GPU, it takes no memory until the receiver has chosen it.
  void offer_ring() {
    auto ring = Ring::allocate(resources_.staging, terms_.slot_bytes);
    if (!ring) return log_fallback("shared memory", ring.error());
    ring_ = std::move(*ring);
    if (device_ring_ != nullptr || commit_ring()) address_.ring = ring_->address();
  }

  bool commit_ring() {
    const Result<> committed = ring_->commit(resources_.options.gpu);
    if (committed) return true;
    log_fallback("shared memory", committed.error());
    ring_.reset();
    return false;
  }

  void offer_pool() {
    address_.pool_on_gpu = resources_.options.gpu != nullptr;
    if (const auto& exported = resources_.pool.exported; terms_.map && address_.pool_on_gpu) {
      address_.device_pool = exported ? DeviceOffer{.address = (*exported)->address()}
                                      : DeviceOffer{.why_not = exported.error().message};
    }
    for (std::size_t i = 0; const auto& [bytes, owner, shared] : resources_.options.pool) {
      LinkDescription::Region& region = address_.pool.emplace_back(
          LinkDescription::Region{reinterpret_cast<std::uintptr_t>(bytes.data()), bytes.size()});
      if (terms_.map) region.shared = shared;
      if (!terms_.read || !address_.no_keys.empty()) continue;
      if (const auto enrolled = endpoint_.enroll(resources_.pool.regions[i++])) {
        region.key = endpoint_.expose(**enrolled);
      } else {
        address_.no_keys = enrolled.error().message;
      }
    }
  }

  [[nodiscard]] std::span<std::byte> room_of(std::uint32_t index) const {
    if (buffers_[index]) return buffers_[index]->lease.bytes();
    return in_ring_ ? ring_->slot(index) : bypass_->slot(index);
  }

  void take_back(std::uint32_t index) override {
    buffers_[index].reset();
    free_slots_.push_front(index);
  }

  void shrink(std::uint32_t index, std::size_t bytes) override {
    if (buffers_[index]) buffers_[index]->lease.shrink(label_bytes() + bytes);
  }

  void on_signal(const Signal& signal, std::span<std::byte> /*data*/,
                 std::optional<Buffer> /*buffer*/) override {
    if (signal.type == Signal::Type::attach && !std::exchange(attached_, true)) {
      push_ = (signal.value & Signal::kCannotFetch) != 0;
      Endpoint::Traits traits = endpoint_.traits();
      traits.hardware &= !push_;
      endpoint_.off_loop([this, how = signal.value, traits] {
        return std::bind_front(&LinkSender::open_window, this, find_supply(how, traits));
      });
    } else if (signal.type == Signal::Type::credit) {
      signal.credited([this, now = Window::Clock::now()](std::size_t index) {
        if (index >= sent_.size() || !sent_[index]) return;
        window_.delivered(now, *std::exchange(sent_[index], std::nullopt));
        buffers_[index].reset();
        free_slots_.push_back(static_cast<std::uint32_t>(index));
      });
    }
  }

  // On the set-up loop, while the window is still shut. Without a pool, the host's ring serves.
  Result<Endpoint::Supply> find_supply(std::uint32_t how, const Endpoint::Traits& traits) {
    const bool mapped = (how & Signal::kMappedRing) != 0 && ring_ != nullptr;
    if (mapped && (device_ring_ == nullptr || commit_ring())) return Endpoint::Supply{};
    ring_.reset();
    if ((how & Signal::kMappedDeviceRing) != 0 && device_ring_ != nullptr)
      return Endpoint::Supply{device_ring_};
    return endpoint_.find_supply(traits);
  }

  void open_window(const Result<Endpoint::Supply>& supply) {
    if (!supply) return endpoint_.fail(supply.error());
    endpoint_.supply_from(*supply);
    in_ring_ = supply->pool == nullptr;
    if (!in_ring_ && supply->enrolled == nullptr)
      longest_ = std::min(kMaxDeviceSlotBytes, device_ring_->longest_slot_bytes());
    sent_.resize(in_ring_ ? ring_->address().slots : terms_.window);
    for (std::uint32_t index = 0; index < sent_.size(); ++index) free_slots_.push_back(index);
    if (!terms_.plain) endpoint_.send({Signal::Type::ready});
  }

  LinkDescription address_;
  std::unique_ptr<Ring> ring_;
  SlotPool* device_ring_ = nullptr;
  bool attached_ = false;
  bool in_ring_ = false;  // The host's.
  bool push_ = false;
  std::uint64_t bypass_token_ = 0;  // Until it has been used.
  std::size_t carried_bytes_ = 0;   // By the library.
  std::size_t longest_ = terms_.slot_bytes;
  Window window_{terms_.window};
  std::deque<std::uint32_t> free_slots_;
  std::vector<std::optional<Window::Mark>> sent_;  // For each slot, once the window is open.
};

}  // namespace

std::unique_ptr<Sender> make_sender(LinkResources resources, const LinkTerms& terms) {
  return std::make_unique<LinkSender>(std::move(resources), terms);
}

}  // namespace kvlane::transport
