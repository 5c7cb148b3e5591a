#pragma once

#include "reference/server/options.h"

namespace kvlane::server {

// Prints a line once it is ready, and returns when it has drained after SIGTERM or SIGINT.
Result<> serve(Options options);

}  // namespace kvlane::server
