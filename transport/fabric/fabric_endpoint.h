#pragma once

#include <memory>

#include "transport/endpoint.h"
#include "transport/fabric/domain.h"

namespace kvlane::transport::fabric {

Result<std::unique_ptr<Endpoint>> open_endpoint(Backend& backend, const Domains& domains,
                                                PortRange ports, Staging& staging);

}  // namespace kvlane::transport::fabric
