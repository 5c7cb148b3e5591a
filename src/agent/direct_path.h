// The direct path's two ends in the agent: what prefill exposes, and how decode reads it.
#pragma once

#include <vector>

#include "protocol/actions.h"
#include "protocol/direct.h"
#include "transport/transport.h"

namespace kvlane {

// The cache's memory. All of the regions can be mapped or none, and there are none if there would
// be too many.
std::vector<transport::Region> regions_of(const LocalCache& cache);

// Prefill's cache through the pool that a link has opened.
Result<protocol::Source> view_source(const transport::PeerPool& pool,
                                     const protocol::ConnectLink& link);

// The runs that the link is to read. A mapped source is copied here and now, and leaves none.
std::vector<transport::Read::Run> begin_read(const protocol::Source& source,
                                             const LocalCache& cache, const protocol::Chunk& chunk);

}  // namespace kvlane
