#pragma once

#include <span>

#include "transport/endpoint.h"
#include "transport/ucx/context.h"

namespace kvlane::transport::ucx {

// What UCX has really chosen for that endpoint, which must not have failed, as "tcp/lo".
std::vector<std::string> lanes_of(ucp_ep_h endpoint, std::uint64_t version);
// Without any lane, they are those that call for every precaution.
Endpoint::Traits traits_of(std::span<const std::string> lanes);

}  // namespace kvlane::transport::ucx
