// A caller's options, checked and turned into the protocol's and the transport's.
#pragma once

#include <memory>

#include "kvlane/agent.h"
#include "protocol/peers.h"
#include "transport/transport.h"

namespace kvlane {

// Both lack what is known only once the agent has its port and its transport.
struct Settings {
  static Result<Settings> from(const std::shared_ptr<const LocalCache>& cache,
                               const AgentOptions& options);

  protocol::Config protocol;
  transport::Options transport;
};

}  // namespace kvlane
