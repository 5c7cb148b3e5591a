// Two network namespaces for the soak's processes, without a way out, and the cables between them.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "core/descriptor.h"
#include "kvlane/agent.h"

namespace kvlane::harness {

class SoakNetwork {
 public:
  // The first carries the control connections, and the others the links.
  static constexpr std::array kCables{"control", "data0", "data1"};

  // It needs root and iproute2. The process must have no other thread.
  static Result<SoakNetwork> create();

  // Moves this process to host 0 or 1, and tells its agent of that.
  Result<> enter(std::size_t host, AgentOptions& options) const;
  Result<> set_cable(std::size_t host, std::size_t cable, bool up) const;

 private:
  Result<> run(std::size_t host, const std::string& script) const;

  std::array<Descriptor, 2> hosts_;
};

// Resets all TCP connections of this process but `spared`, as a firewall may.
void reset_connections(int spared = -1);

}  // namespace kvlane::harness
