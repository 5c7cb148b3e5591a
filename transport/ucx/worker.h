#pragma once

#include <memory>

#include "transport/endpoint.h"
#include "transport/ucx/context.h"

namespace kvlane::transport::ucx {

// A UCX worker with one endpoint. Only destroying a worker is sure to end its operations.
Result<std::unique_ptr<Endpoint>> open_worker(Context& context, const EndpointSetting& setting);

// One thread of UCX's accepts connections for all of a process's workers. A child that is forked
// while there is a worker never gets that thread, and its sockets would wake the parent's.
Result<> check_can_use_tcp();

}  // namespace kvlane::transport::ucx
