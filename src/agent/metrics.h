// One agent's Prometheus metrics; docs/operations.md lists them. Any thread may call these.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "agent/channel/channel.h"
#include "kvlane/agent.h"
#include "protocol/actions.h"

namespace kvlane {

class Metrics {
 public:
  explicit Metrics(const std::string& transport);
  ~Metrics();

  void started(RequestKind kind);
  void ended(RequestKind kind, const protocol::End& end, double seconds);
  // The call failed, and started nothing.
  void refused(RequestKind kind, ErrorKind reason);
  void disconnected(ErrorKind reason);
  void resumed(protocol::Resumed::What what);
  void set_card(const std::string& name, bool up);
  [[nodiscard]] LinkMeter meter_link(const std::string& route, bool sender);
  // Bytes that a peer has read by itself.
  void served(std::int64_t bytes);

  void set(const AgentStats& stats);

  // In the text format.
  static std::string render(std::span<const Metrics* const> all, bool with_ranks);

 private:
  struct Families;
  std::unique_ptr<Families> families_;
};

}  // namespace kvlane
