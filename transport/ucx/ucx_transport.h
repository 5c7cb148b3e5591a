#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transport/transport.h"

namespace kvlane::transport::ucx {

Result<std::unique_ptr<Transport>> create(const Options& options);

// Of the library that was loaded, which may be later than the one that kvlane was built with.
std::string version();
Result<std::vector<std::string>> devices();

}  // namespace kvlane::transport::ucx
