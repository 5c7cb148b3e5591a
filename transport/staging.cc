#include "transport/staging.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/log.h"

namespace kvlane::transport {
namespace {

constexpr auto kSend = static_cast<std::size_t>(SlotUse::send);
constexpr auto kReceive = static_cast<std::size_t>(SlotUse::receive);
constexpr std::size_t kMostLentBytes = 16 * kMaxSlotBytes;

}  // namespace

Result<> Staging::start(Backend& backend, bool shares_memory) {
  if (options_.gpu == nullptr) return {};
  if (const auto allocated = allocate_on_device(backend, shares_memory); !allocated) {
    log(LogLevel::warning, "chunks will pass through the host; lower device_staging_bytes: {}",
        allocated.error().message);
    exported_ = allocated.error();
  }
  for (const auto& pool : on_device_) pool_bytes_ += pool ? pool->owned().bytes.size() : 0;
  // A launch may wait milliseconds for the engine's kernel, so pinned slots must be many and long.
  if (!on_device_[kReceive])
    host_pool_bytes_ += std::min(options_.device_staging_bytes / 8, kMostLentBytes);
  for (const SlotUse use : {SlotUse::send, SlotUse::receive}) KVLANE_TRY(host_pool(use));
  return {};
}

Result<> Staging::allocate_on_device(Backend& backend, bool shares_memory) {
  if (options_.device_staging_bytes == 0) return {};
  KVLANE_ASSIGN(auto sending, SlotPool::allocate(options_.gpu, MemoryKind::device,
                                                 options_.device_staging_bytes / 4 * 3));
  const Result<> reached = open_to_cards(backend, *sending);
  if (!reached) {
    log(options_.cards.nearest.empty() ? LogLevel::info : LogLevel::warning,
        "chunks for other hosts will pass through pinned memory: {}", reached.error().message);
  }
  if (shares_memory) exported_ = Export::create(*options_.gpu, {sending->owned()});
  if (reached || exported_) on_device_[kSend] = std::move(sending);
  return {};
}

// Only trying tells, since a library may do it by nvidia_peermem or by dma-buf.
Result<> Staging::open_to_cards(Backend& backend, SlotPool& sending) {
  KVLANE_TRY(sending.memory().registration(backend));
  KVLANE_ASSIGN(auto receiving, SlotPool::allocate(options_.gpu, MemoryKind::device,
                                                   options_.device_staging_bytes / 4));
  KVLANE_TRY(receiving->memory().registration(backend));
  on_device_[kReceive] = std::move(receiving);
  return {};
}

void Staging::withdraw() {
  if (exported_) (*exported_)->withdraw();
}

Result<SlotPool*> Staging::host_pool(SlotUse use) {
  std::unique_ptr<SlotPool>& pool = on_host_.at(static_cast<std::size_t>(use));
  if (!pool) {
    KVLANE_ASSIGN(pool, SlotPool::allocate(options_.gpu, MemoryKind::pinned, host_pool_bytes_));
    pool_bytes_ += pool->owned().bytes.size();
  }
  return pool.get();
}

SlotPool* Staging::card_pool(SlotUse use) const {
  return on_device_[kReceive] ? on_device_.at(static_cast<std::size_t>(use)).get() : nullptr;
}

Result<std::pair<SlotPool*, const Export*>> Staging::device_ring() const {
  if (!exported_) return exported_.error();
  return std::pair<SlotPool*, const Export*>(on_device_[kSend].get(), exported_->get());
}

std::size_t Staging::long_ring_bytes() const {
  return std::max<std::size_t>(ring_bytes_, options_.staging_bytes / 4) - ring_bytes_;
}

std::shared_ptr<void> Staging::reserve_ring(std::size_t bytes) {
  if (ring_bytes_ + bytes > options_.staging_bytes / 2) return nullptr;
  ring_bytes_ += bytes;
  return {this, [bytes](Staging* staging) { staging->ring_bytes_ -= bytes; }};
}

std::size_t Staging::slot_bytes() const {
  // A link whose own card can't reach the GPU still needs room for one slot on the host.
  const std::size_t units = host_pool_bytes_ / kSlotBytes;
  const auto& receiving = on_device_[kReceive];
  return std::min(kMaxSlotBytes, receiving
                                     ? std::min(receiving->longest_slot_bytes(), units * kSlotBytes)
                                     : units / 3 * kSlotBytes);
}

// Where chunks stay in their slots until they have arrived, the pools bound them further.
std::size_t Staging::window() const {
  return std::min(options_.staging_bytes / kSlotBytes, kMaxWindowSlots);
}

}  // namespace kvlane::transport
