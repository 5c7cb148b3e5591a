#include "agent/channel/source.h"

#include <bit>

#include "cache/allocation.h"
#include "core/error.h"

namespace kvlane {

std::vector<transport::Region> regions_of(const LocalCache& cache) {
  std::vector<transport::Region> plain;
  std::vector<transport::Region> shared;
  bool all_shared = true;
  for (const Extent& extent : extents_of(cache)) {
    plain.push_back({{std::bit_cast<std::byte*>(extent.begin),
                      static_cast<std::size_t>(extent.end - extent.begin)}});
    const auto allocation = find_allocation(extent);
    all_shared = all_shared && allocation;
    if (all_shared && (shared.empty() || shared.back().owner != allocation))
      shared.push_back({allocation->bytes, allocation, allocation->host.address()});
  }
  std::vector<transport::Region>& regions = all_shared ? shared : plain;
  if (regions.size() > transport::kMaxRegions) regions.clear();
  return regions;
}

Result<protocol::Source> view_source(const transport::PeerPool& pool,
                                     const protocol::ConnectLink& link) {
  std::vector<Window> windows;
  for (const auto& [address, bytes, mapping] : pool.regions) {
    auto* there = std::bit_cast<std::byte*>(address);
    windows.push_back(
        {Extent::of(there, static_cast<std::int64_t>(bytes)), pool.mapped ? mapping : there});
  }
  KVLANE_ASSIGN(LocalCache cache, within("the place of the peer's cache",
                                         view_peer_cache(*link.source, link.placement, windows)));
  return protocol::Source{std::make_shared<const LocalCache>(std::move(cache)), pool.mapped,
                          pool.hardware};
}

}  // namespace kvlane
