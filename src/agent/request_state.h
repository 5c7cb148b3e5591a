#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "kvlane/handles.h"
#include "protocol/actions.h"

namespace kvlane {

class Engine;

// What a request's handles share.
struct RequestState {
  // Fixed before the first handle is made.
  RequestKind kind = RequestKind::offer;
  protocol::Serial serial = 0;
  std::string request_id;
  std::string ticket;
  std::weak_ptr<Engine> engine;

  mutable std::mutex mutex;
  mutable std::condition_variable ended;
  std::optional<protocol::End> end;
};

}  // namespace kvlane
