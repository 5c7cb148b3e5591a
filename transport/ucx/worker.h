#pragma once

#include <memory>

#include "transport/endpoint.h"
#include "transport/ucx/context.h"

namespace kvlane::transport::ucx {

// A UCX worker with one endpoint. Only destroying a worker is sure to end its operations.
Result<std::unique_ptr<Endpoint>> open_worker(Context& context, Staging& staging);

}  // namespace kvlane::transport::ucx
