// The end of a link that takes chunks, or reads the other end's pool.
#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "transport/links.h"
#include "transport/ring.h"

namespace kvlane::transport {
namespace {

// Long enough to be worth several threads, and short enough that other peers hardly wait.
constexpr std::size_t kMappedReadBytes = std::size_t{32} << 20;

// Which of `regions`, in ascending order, holds `address`, and how many bytes from there on.
template <class Regions, class Bounds>
std::pair<std::size_t, std::size_t> locate(const Regions& regions, std::uintptr_t address,
                                           Bounds bounds) {
  const auto after = std::ranges::upper_bound(
      regions, address, {}, [&](const auto& region) { return bounds(region).first; });
  KVLANE_ASSERT(after != regions.begin());
  const auto [begin, bytes] = bounds(*(after - 1));
  KVLANE_ASSERT(address - begin < bytes);
  return {after - 1 - regions.begin(), bytes - (address - begin)};
}

class LinkReceiver final : public LinkEnd<Receiver> {
 public:
  LinkReceiver(const LinkResources& resources, const LinkTerms& terms, const LinkEvents& events)
      : LinkEnd(resources, terms, events), on_chunk_(events.on_chunk) {}

  [[nodiscard]] std::string address() const override {
    return LinkDescription{.endpoint = endpoint_.address()}.encode();
  }

  Result<> connect(std::string_view peer_address) override {
    KVLANE_ASSIGN(peer_, LinkDescription::decode(peer_address));
    KVLANE_TRY(endpoint_.connect(peer_.endpoint));
    if (terms_.same_host && peer_.ring_slots != 0) {
      auto ring = SharedBuffer::map(peer_.ring, peer_.ring_slots * kSlotBytes);
      if (ring) {
        ring_ = std::move(*ring);
      } else {
        log_no_ring(ring.error());
      }
    }
    std::uint32_t how = Signal::kMappedRing;
    if (!ring_) {
      KVLANE_TRY(endpoint_.check_peer_can_send_chunks());
      how = check_cma() ? 0 : Signal::kCannotFetch;
    }
    endpoint_.send({.type = Signal::Type::attach, .value = how});
    return {};
  }

  Result<PeerPool> open_pool() override {
    if (peer_.pool.empty()) return fail(ErrorKind::denied, "the peer doesn't expose its cache");
    PeerPool pool;
    for (const auto& region : peer_.pool) pool.regions.push_back({region.address, region.bytes});
    auto opened = terms_.map ? map_pool(pool) : Error{ErrorKind::denied, "it wasn't agreed on"};
    if (!opened && terms_.read) {
      if (terms_.map) log(LogLevel::warning, "{}", opened.error().message);
      opened = add_keys(pool);
    }
    KVLANE_TRY(std::move(opened));
    return pool;
  }

  bool try_read(const std::function<std::optional<Read>(std::size_t)>& next) override {
    if (!endpoint_.usable() || endpoint_.reads() == kWindowSlots) return false;
    std::optional<Read> read = next(mappings_.empty() ? kSlotBytes : kMappedReadBytes);
    if (!read) return false;
    if (read->runs.empty()) {
      read->done({});
    } else {
      endpoint_.read(split(read->runs), std::move(read->done));
    }
    return true;
  }

 private:
  // UCX aborts on a read that the kernel forbids.
  [[nodiscard]] Result<> check_cma() const {
    return endpoint_.traits().cma ? peer_.process.check_readable() : Result<>();
  }

  Result<> map_pool(PeerPool& pool) {
    std::vector<SharedBuffer> mappings;
    for (const auto& region : peer_.pool) {
      KVLANE_ASSIGN(mappings.emplace_back(),
                    within("the peer's cache", SharedBuffer::map(region.shared, region.bytes)));
    }
    mappings_ = std::move(mappings);
    for (std::size_t i = 0; i < mappings_.size(); ++i)
      pool.regions[i].mapping = mappings_[i].bytes().data();
    pool.mapped = true;
    pool.route = "mapped memory";
    return {};
  }

  Result<> add_keys(PeerPool& pool) {
    if (!peer_.no_keys.empty()) return fail(ErrorKind::io, "there: {}", printable(peer_.no_keys));
    for (LinkMemory& memory : resources_.pool) KVLANE_TRY(memory.registration(resources_.backend));
    KVLANE_TRY(check_cma());
    for (const auto& region : peer_.pool) KVLANE_TRY(endpoint_.add_key(region.key));
    const Endpoint::Traits traits = endpoint_.traits();
    pool.hardware = traits.hardware;
    pool.route = fmt::format("{} {} direct", terms_.library, traits.route);
    return {};
  }

  // Neighbouring regions have different keys, so a run that spans two becomes two.
  [[nodiscard]] std::vector<Transfer> split(std::span<const Read::Run> runs) const {
    std::vector<Transfer> transfers;
    transfers.reserve(runs.size());
    for (Read::Run run : runs) {
      while (run.bytes != 0) {
        const auto [memory, room] = locate(
            resources_.options.pool, reinterpret_cast<std::uintptr_t>(run.here),
            [](const Region& r) {
              return std::pair(reinterpret_cast<std::uintptr_t>(r.bytes.data()), r.bytes.size());
            });
        const auto [key, left] =
            locate(peer_.pool, run.there,
                   [](const LinkDescription::Region& r) { return std::pair(r.address, r.bytes); });
        const std::size_t bytes = std::min({run.bytes, room, left});
        transfers.push_back({{run.here, run.there, bytes}, &resources_.pool[memory], key});
        run = {run.here + bytes, run.there + bytes, run.bytes - bytes};
      }
    }
    return transfers;
  }

  void on_signal(const Signal& signal, std::span<const std::byte> data) override {
    const bool in_ring = signal.type == Signal::Type::ring;
    if (!in_ring && signal.type != Signal::Type::chunk) return;
    if (!endpoint_.usable() || signal.slot >= (ring_ ? peer_.ring_slots : kWindowSlots) ||
        in_ring != ring_.has_value() || signal.value > kSlotBytes) {
      return endpoint_.fail({ErrorKind::corrupt, "the peer sent a chunk outside its window"});
    }
    learn_route(in_ring);
    on_chunk_(ring_ ? ring_->bytes().subspan(signal.slot * kSlotBytes, signal.value) : data);

    // Over a network a credit costs a system call on each side, so they go back in batches unless
    // they free memory. The sender always has the other half of the window.
    owed_slots_ |= 1U << signal.slot;
    if (ring_ || traits_.lends ||
        std::cmp_greater_equal(std::popcount(owed_slots_), kWindowSlots / 2)) {
      endpoint_.send({.type = Signal::Type::credit, .value = std::exchange(owed_slots_, 0)});
    }
  }

  std::function<void(std::span<const std::byte>)> on_chunk_;
  LinkDescription peer_;
  std::optional<SharedBuffer> ring_;
  std::vector<SharedBuffer> mappings_;
  std::uint32_t owed_slots_ = 0;
};

}  // namespace

std::unique_ptr<Receiver> make_receiver(const LinkResources& resources, const LinkTerms& terms,
                                        const LinkEvents& events) {
  return std::make_unique<LinkReceiver>(resources, terms, events);
}

}  // namespace kvlane::transport
