#pragma once

#include "transport/endpoint.h"
#include "transport/ucx/context.h"

namespace kvlane::transport::ucx {

// What UCX has really chosen for that endpoint. It only tells that in print.
Endpoint::Traits traits_of(ucp_ep_h endpoint);
Endpoint::Traits traits_in(const std::vector<std::vector<std::string>>& lines);

}  // namespace kvlane::transport::ucx
