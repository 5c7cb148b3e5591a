#include "agent/direct_path.h"

#include <algorithm>
#include <bit>

#include "cache/direct_copy.h"
#include "core/error.h"

namespace kvlane {

std::vector<transport::Region> regions_of(const LocalCache& cache) {
  std::vector<transport::Region> plain;
  std::vector<transport::Region> shared;
  bool all_shared = cache.gpu == nullptr;
  for (const Extent& extent : extents_of(cache)) {
    plain.push_back({{std::bit_cast<std::byte*>(extent.begin),
                      static_cast<std::size_t>(extent.end - extent.begin)}});
    const auto allocation = find_allocation(extent);
    all_shared = all_shared && allocation;
    if (all_shared && (shared.empty() || shared.back().shared != allocation))
      shared.push_back({allocation->bytes(), allocation});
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

std::vector<transport::Read::Run> begin_read(const protocol::Source& source,
                                             const LocalCache& cache,
                                             const protocol::Chunk& chunk) {
  const CachePayload from{*source.cache, *chunk.source};
  const CachePayload to{cache, *chunk.selection};
  std::vector<transport::Read::Run> runs;
  if (source.mapped) {
    copy_range(from, to, chunk.range.offset, chunk.range.bytes);
    return runs;
  }
  for_each_run(from, to, chunk.range.offset, chunk.range.bytes,
               [&](const std::byte* there, std::byte* here, std::int64_t bytes) {
                 runs.push_back({here, reinterpret_cast<std::uintptr_t>(there),
                                 static_cast<std::size_t>(bytes)});
               });
  return runs;
}

}  // namespace kvlane
