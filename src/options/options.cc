#include "options/options.h"

#include <algorithm>

namespace kvlane {

std::string Option::flag() const {
  std::string flag = "--";
  std::ranges::replace(flag += key, '_', '-');
  return flag;
}

std::vector<Option> options_of(AgentOptions& agent) {
  const auto of_links = [](Option option) {
    option.tests_links = true;
    return option;
  };
  return {
      {"listen", &agent.listen, "HOST:PORT of rank 0's agent; further ranks take the next ports"},
      {"advertise", &agent.advertise, "HOST or HOST:PORT for tickets [listen]"},
      of_links({"transport", &agent.transport, "The library", {"auto", "ucx", "libfabric"}}),
      of_links({"provider", &agent.provider, "libfabric's provider [the best that there is]"}),
      of_links({"devices", &agent.devices,
                "Network devices, with commas between [a GPU's nearest cards]"}),
      of_links({"data_ports", &agent.data_ports, "FIRST-LAST, for the links' TCP ports [any]"}),
      of_links({"allow_direct", &agent.allow_direct, "Let peers read the whole cache by RDMA"}),
      of_links({"path", &agent.path, "How hand-offs travel", {"auto", "packed", "direct"}}),
      {"shared_memory", &agent.shared_memory, "Use it with peers on this host"},
      {"lease_seconds", &agent.lease_seconds,
       "How long an offer waits for decode, or for a loss to pass"},
      {"peer_timeout_seconds", &agent.peer_timeout_seconds,
       "Until a silent connection or link is replaced"},
      {"staging_bytes", &agent.staging_bytes, "Each agent's buffers for chunks in flight"},
      {.key = "device_staging_bytes",
       .value = &agent.device_staging_bytes,
       .help = "The same in a GPU's memory, for a cache that is there",
       .least = 0},
      of_links({.key = "lanes",
                .value = &agent.lanes,
                .help = "Each agent's threads that move KV [by its cards and cores]",
                .most = 64}),
      {"allow_lossy", &agent.allow_lossy, "Take hand-offs that lose precision"},
      {"peers", &agent.peers, "Without a secret, an agent that tickets may name; may be repeated"},
      {.key = "secret_file",
       .value = &agent.secret_file,
       .help = "Holds the agents' secret [KVLANE_SECRET_FILE]",
       .is_path = true},
      of_links({"allow_unauthenticated", &agent.allow_unauthenticated,
                "Go beyond loopback without a secret"}),
  };
}

}  // namespace kvlane
