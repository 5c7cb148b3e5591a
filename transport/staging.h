// All the memory that an agent's chunks pass through, and its budgets.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "transport/slot_pool.h"

namespace kvlane::transport {

enum class SlotUse : std::uint8_t { send, receive };

// Of the host's budget, a quarter is for sending, a quarter for receiving and half for rings. Of
// the GPU's, three quarters are for sending, and are also the ring that peers on this host map; the
// rest is for receiving, and goes to the host's two pools if no card reaches the GPU. All but
// allocated_bytes is for the set-up loop.
class Staging {
 public:
  // It must outlive this.
  explicit Staging(const Options& options) : options_(options) {}

  // With a GPU, it allocates all but the host's rings now, before an engine has filled that GPU.
  // Without one, each pool is allocated for the first link that needs it.
  Result<> start(Backend& backend, bool shares_memory);
  // As Export::withdraw, for the ring on the GPU.
  void withdraw();

  Result<SlotPool*> host_pool(SlotUse use);
  // Null unless a card can reach it.
  [[nodiscard]] SlotPool* card_pool(SlotUse use) const;
  // The GPU's sending pool, or why peers can't map it.
  [[nodiscard]] Result<std::pair<SlotPool*, const Export*>> device_ring() const;

  // What a ring of long slots may take now, so that half of the share is left for other peers.
  [[nodiscard]] std::size_t long_ring_bytes() const;
  // The bytes count in the rings' share for as long as the result lives. Null if they don't fit.
  [[nodiscard]] std::shared_ptr<void> reserve_ring(std::size_t bytes);

  [[nodiscard]] std::size_t host_pool_bytes() const { return host_pool_bytes_; }
  [[nodiscard]] std::size_t slot_bytes() const;
  [[nodiscard]] std::size_t window() const;
  [[nodiscard]] std::size_t allocated_bytes() const { return pool_bytes_ + ring_bytes_; }

 private:
  using Pools = std::array<std::unique_ptr<SlotPool>, 2>;  // By use.

  Result<> allocate_on_device(Backend& backend, bool shares_memory);
  Result<> open_to_cards(Backend& backend, SlotPool& sending);

  const Options& options_;
  std::size_t host_pool_bytes_ = options_.staging_bytes / 4;
  Pools on_host_;
  Pools on_device_;
  Result<std::unique_ptr<Export>> exported_ =
      Error{ErrorKind::denied, "it has no staging on a GPU"};
  std::atomic<std::size_t> pool_bytes_ = 0;
  std::atomic<std::size_t> ring_bytes_ = 0;
};

}  // namespace kvlane::transport
