#pragma once

#include <memory>
#include <vector>

#include "transport/backend.h"

namespace kvlane::transport {

// A transport over those libraries, best first. It starts the first that can be started.
Result<std::unique_ptr<Transport>> make_hub(std::vector<Library> libraries, const Options& options);

}  // namespace kvlane::transport
