#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "kvlane/handles.h"
#include "protocol/actions.h"

namespace kvlane {

class AgentCore;

// What a request's handles share.
struct RequestState : std::enable_shared_from_this<RequestState> {
  // Fixed before the first handle is made.
  RequestKind kind = RequestKind::offer;
  protocol::Serial serial = 0;
  std::string request_id;
  std::string ticket;
  std::int64_t layers = 0;
  std::int64_t blocks = 0;           // That it pins.
  bool is_fetch = false;             // Only its pull is reported.
  std::shared_ptr<const void> loan;  // Of an offer of weights, until it ends.
  protocol::Time started_at;
  std::weak_ptr<AgentCore> core;

  mutable std::mutex mutex;
  mutable std::condition_variable ended;
  std::optional<protocol::End> end;
  // From then on `end` is fixed, and is read without the mutex, which a forked child may find held.
  std::atomic<bool> done = false;
  // A pull's layers. They have their own signal, so that those who wait for the end sleep on.
  mutable std::condition_variable progressed;
  std::vector<bool> arrived;
};

}  // namespace kvlane
