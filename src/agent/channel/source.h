// A cache as a source for decode: what prefill exposes, and what decode makes of that.
#pragma once

#include <vector>

#include "protocol/actions.h"
#include "protocol/channel.h"
#include "transport/transport.h"

namespace kvlane {

// The cache's memory. All of the regions can be mapped or none, and there are none if there would
// be too many.
std::vector<transport::Region> regions_of(const LocalCache& cache);

// Prefill's cache through the pool that a link has opened.
Result<protocol::Source> view_source(const transport::PeerPool& pool,
                                     const protocol::ConnectLink& link);

}  // namespace kvlane
