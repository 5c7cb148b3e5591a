#include "transport/slot_pool.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "memory/host_buffer.h"

namespace kvlane::transport {
namespace {

std::size_t units_for(std::size_t bytes) {
  return std::max<std::size_t>(1, (bytes + kSlotBytes - 1) / kSlotBytes);
}

}  // namespace

SlotPool::Lease& SlotPool::Lease::operator=(Lease&& other) noexcept {
  std::swap(pool_, other.pool_);
  std::swap(first_, other.first_);
  std::swap(units_, other.units_);
  std::swap(held_, other.held_);
  return *this;
}

SlotPool::Lease::~Lease() {
  if (pool_ == nullptr) return;
  pool_->give_back(first_, units_);
  --*held_;
}

std::span<std::byte> SlotPool::Lease::bytes() const {
  return pool_->owned_.bytes.subspan(offset(), units_ * kSlotBytes);
}

void SlotPool::Lease::shrink(std::size_t bytes) {
  const std::size_t kept = units_for(bytes);
  if (kept < units_) pool_->give_back(first_ + kept, std::exchange(units_, kept) - kept);
}

Result<std::unique_ptr<SlotPool>> SlotPool::allocate(Gpu* gpu, MemoryKind where,
                                                     std::size_t bytes) {
  bytes -= bytes % kSlotBytes;
  if (gpu == nullptr) {
    KVLANE_ASSIGN(HostBuffer buffer, HostBuffer::allocate(bytes));
    const auto owner = std::make_shared<const HostBuffer>(std::move(buffer));
    return std::unique_ptr<SlotPool>(new SlotPool({owner->bytes(), owner}, Memory::host, {}));
  }
  KVLANE_ASSIGN(const std::shared_ptr<std::byte> data, gpu->allocate(where, bytes));
  const bool pinned = where == MemoryKind::pinned;
  return std::unique_ptr<SlotPool>(new SlotPool({{data.get(), bytes}, data},
                                                pinned ? Memory::pinned : Memory::device,
                                                pinned ? Device() : gpu->device()));
}

SlotPool::SlotPool(OwnedBytes owned, Memory kind, Device device)
    : owned_(std::move(owned)),
      kind_(kind),
      memory_(owned_.bytes, device),
      reserved_(owned_.bytes.size() / kSlotBytes / 3),
      free_units_(owned_.bytes.size() / kSlotBytes),
      free_{{0, free_units_}} {}

// The lowest that fits, so that the same few stay in the CPU's caches.
std::optional<SlotPool::Lease> SlotPool::take(std::size_t least, std::size_t most,
                                              std::size_t& held) {
  const std::scoped_lock lock(mutex_);
  std::size_t units = units_for(most);
  if (held != 0 && free_units_ < units + reserved_) return std::nullopt;
  if (held == 0) {
    std::size_t longest = 0;
    for (const auto& [first, count] : free_) longest = std::max(longest, count);
    units = std::max(units_for(least), std::min({units, free_units_ / 2, longest}));
  }
  const auto found =
      std::ranges::find_if(free_, [&](const auto& run) { return run.second >= units; });
  if (found == free_.end()) return std::nullopt;
  const auto [first, count] = *found;
  free_.erase(found);
  if (count > units) free_[first + units] = count - units;
  free_units_ -= units;
  return Lease(*this, first, units, held);
}

void SlotPool::give_back(std::size_t first, std::size_t units) {
  const std::scoped_lock lock(mutex_);
  free_units_ += units;
  if (const auto after = free_.extract(first + units)) units += after.mapped();
  const auto next = free_.lower_bound(first);
  if (next != free_.begin() && std::prev(next)->first + std::prev(next)->second == first) {
    std::prev(next)->second += units;
  } else {
    free_.emplace_hint(next, first, units);
  }
}

}  // namespace kvlane::transport
