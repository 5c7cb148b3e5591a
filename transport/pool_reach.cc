#include "transport/pool_reach.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::transport {
namespace {

// Long enough to be worth several threads or a launch, and short enough that others hardly wait.
constexpr std::size_t kHostPieceBytes = std::size_t{32} << 20;
constexpr std::size_t kDevicePieceBytes = std::size_t{128} << 20;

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

}  // namespace

Result<std::unique_ptr<Import>> open_offer(Gpu& gpu, const DeviceOffer& offer, std::size_t pieces) {
  if (!offer.why_not.empty()) return fail(ErrorKind::io, "there: {}", printable(offer.why_not));
  KVLANE_ASSIGN(auto opened, Import::open(gpu, offer.address));
  if (opened->pieces().size() == pieces) return opened;
  return fail(ErrorKind::corrupt, "it has {} pieces, and not {}", opened->pieces().size(), pieces);
}

PeerPool PoolReach::describe() const {
  PeerPool pool;
  for (const auto& region : peer_.pool) pool.regions.push_back({region.address, region.bytes});
  return pool;
}

Result<PeerPool> PoolReach::map() {
  PeerPool pool = describe();
  Gpu* gpu = resources_.options.gpu;
  if (gpu != nullptr) {
    KVLANE_ASSIGN(on_device_, open_offer(*gpu, peer_.device_pool, peer_.pool.size()));
  }
  for (std::size_t i = 0; i < pool.regions.size(); ++i) {
    if (gpu == nullptr) {
      KVLANE_ASSIGN(on_host_.emplace_back(),
                    SharedBuffer::map(peer_.pool[i].shared, peer_.pool[i].bytes));
    }
    const std::span bytes = gpu != nullptr ? on_device_->pieces()[i].bytes : on_host_[i].bytes();
    if (bytes.size() != pool.regions[i].bytes)
      return fail(ErrorKind::corrupt, "a region isn't as long as was told");
    pool.regions[i].mapping = bytes.data();
  }
  pool.mapped = true;
  if (gpu != nullptr) pool.memory = memory_of(*on_device_);
  pool.route = gpu != nullptr ? "mapped device memory" : "mapped memory";
  pool.piece_bytes = gpu != nullptr ? kDevicePieceBytes : kHostPieceBytes;
  return pool;
}

Result<PeerPool> PoolReach::add_keys(const LinkTerms& terms) {
  Endpoint& endpoint = *resources_.endpoint;
  const Endpoint::Traits traits = endpoint.traits();
  if ((peer_.pool_on_gpu || resources_.options.gpu != nullptr) && !traits.hardware) {
    return fail(ErrorKind::unsupported, "{} would only emulate reads with a GPU's memory",
                traits.route);
  }
  if (!peer_.no_keys.empty()) return fail(ErrorKind::io, "there: {}", printable(peer_.no_keys));
  for (LinkMemory& memory : resources_.pool.regions) {
    KVLANE_ASSIGN(own_.emplace_back(), endpoint.enroll(memory));
  }
  // UCX aborts on a read that the kernel forbids.
  if (traits.cma) KVLANE_TRY(peer_.process.check_readable());
  for (const auto& region : peer_.pool) KVLANE_TRY(endpoint.add_key(region.key));
  PeerPool pool = describe();
  pool.hardware = traits.hardware;
  pool.route = fmt::format("{} {} direct", terms.library, traits.route);
  pool.piece_bytes = terms.slot_bytes;
  return pool;
}

std::vector<Transfer> PoolReach::split(std::span<const Read::Run> runs) const {
  std::vector<Transfer> transfers;
  transfers.reserve(runs.size());
  for (Read::Run run : runs) {
    while (run.bytes != 0) {
      const auto [memory, room] = locate(
          resources_.options.pool, reinterpret_cast<std::uintptr_t>(run.here), [](const Region& r) {
            return std::pair(reinterpret_cast<std::uintptr_t>(r.bytes.data()), r.bytes.size());
          });
      const auto [key, left] = locate(peer_.pool, run.there, [](const LinkDescription::Region& r) {
        return std::pair(r.address, r.bytes);
      });
      const std::size_t bytes = std::min({run.bytes, room, left, kSlotBytes});
      transfers.push_back({{run.here, run.there, bytes}, own_[memory], key});
      run = {run.here + bytes, run.there + bytes, run.bytes - bytes};
    }
  }
  return transfers;
}

}  // namespace kvlane::transport
