// One piece of memory, lent out in multiples of kSlotBytes to the links of all lanes.
#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "transport/backend.h"

namespace kvlane::transport {

class SlotPool {
 public:
  // For one thread at a time, as is the count that it takes part in.
  class Lease {
   public:
    Lease(Lease&& other) noexcept { *this = std::move(other); }
    Lease& operator=(Lease&& other) noexcept;
    ~Lease();

    [[nodiscard]] SlotPool& pool() const { return *pool_; }
    [[nodiscard]] std::span<std::byte> bytes() const;
    [[nodiscard]] std::size_t offset() const { return first_ * kSlotBytes; }
    void shrink(std::size_t bytes);

   private:
    friend class SlotPool;

    Lease(SlotPool& pool, std::size_t first, std::size_t units, std::size_t& held)
        : pool_(&pool), first_(first), units_(units), held_(&held) {
      ++held;
    }

    SlotPool* pool_ = nullptr;
    std::size_t first_ = 0;
    std::size_t units_ = 0;
    std::size_t* held_ = nullptr;
  };

  // Pinned or on the device if there is a GPU, and otherwise the host's.
  static Result<std::unique_ptr<SlotPool>> allocate(Gpu* gpu, MemoryKind where, std::size_t bytes);

  [[nodiscard]] Memory kind() const { return kind_; }
  [[nodiscard]] const OwnedBytes& owned() const { return owned_; }
  [[nodiscard]] LinkMemory& memory() { return memory_; }
  // The longest of which one link can have two at once.
  [[nodiscard]] std::size_t longest_slot_bytes() const { return reserved_ * kSlotBytes; }

  // Of `most` bytes; or, for a link that holds none, perhaps of only `least`. `held` counts the
  // link's leases. A third of the pool is kept for links that hold none, and those take at most
  // half of what is left, so that stalled peers sitting on their slots don't starve the others.
  std::optional<Lease> take(std::size_t least, std::size_t most, std::size_t& held);

 private:
  SlotPool(OwnedBytes owned, Memory kind, Device device);

  void give_back(std::size_t first, std::size_t units);

  OwnedBytes owned_;
  Memory kind_;
  LinkMemory memory_;
  std::size_t reserved_;

  std::mutex mutex_;  // For these two.
  std::size_t free_units_;
  std::map<std::size_t, std::size_t> free_;  // From first unit to count; no two touch.
};

}  // namespace kvlane::transport
