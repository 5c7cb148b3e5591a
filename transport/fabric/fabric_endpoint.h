#pragma once

#include <memory>

#include "transport/endpoint.h"
#include "transport/fabric/domain.h"

namespace kvlane::transport::fabric {

Result<std::unique_ptr<Endpoint>> open_endpoint(Backend& backend, std::shared_ptr<Domain> domain,
                                                PortRange ports, const EndpointSetting& setting);

}  // namespace kvlane::transport::fabric
