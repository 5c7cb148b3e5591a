// One agent's Prometheus metrics; docs/operations.md lists them. Any thread may call these.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "kvlane/agent.h"
#include "protocol/actions.h"

namespace kvlane {

class Metrics {
 public:
  // Counts a link's bytes. The link counts as open until the last copy of this is gone.
  using LinkMeter = std::function<void(std::int64_t bytes)>;

  explicit Metrics(const std::string& transport);
  ~Metrics();

  void started(RequestKind kind);
  void ended(RequestKind kind, const protocol::End& end, double seconds);
  // The call failed, and started nothing.
  void refused(RequestKind kind, ErrorKind reason);
  void disconnected(ErrorKind reason);
  [[nodiscard]] LinkMeter meter_link(const std::string& route, bool sender);

  // In the text format.
  [[nodiscard]] std::string render(const AgentStats& stats);

 private:
  struct Families;
  std::unique_ptr<Families> families_;
};

}  // namespace kvlane
