// How a receiver reaches the sender's cache: it maps it, or has the keys to read it.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "transport/links.h"

namespace kvlane::transport {

// The mappings last as long as this. All but `split` is for the set-up loop.
class PoolReach {
 public:
  PoolReach(const LinkResources& resources, const LinkDescription& peer)
      : resources_(resources), peer_(peer) {}

  Result<PeerPool> map();
  Result<PeerPool> add_keys(const LinkTerms& terms);

  // Neighbouring regions have different keys, so a run that spans two becomes two.
  [[nodiscard]] std::vector<Transfer> split(std::span<const Read::Run> runs) const;

 private:
  [[nodiscard]] PeerPool describe() const;

  const LinkResources& resources_;
  const LinkDescription& peer_;
  std::vector<SharedBuffer> on_host_;
  std::unique_ptr<Import> on_device_;
  std::vector<const Enrolled*> own_;  // One for each region here.
};

inline Memory memory_of(const Import& mapped) {
  return mapped.is_on_another_gpu() ? Memory::peer_device : Memory::device;
}

// Maps what the sender has offered, or fails with its reason.
Result<std::unique_ptr<Import>> open_offer(Gpu& gpu, const DeviceOffer& offer, std::size_t pieces);

}  // namespace kvlane::transport
