// The ways that a hand-off can take in this build.
#pragma once

#include <algorithm>
#include <ostream>
#include <string>
#include <vector>

#include "kvlane/agent.h"
#include "transport/transport.h"

namespace kvlane::test {

inline bool is_built_in(std::string_view library) {
  return std::ranges::count(transport::names(), library) != 0;
}

struct Route {
  [[nodiscard]] AgentOptions apply(AgentOptions options) const {
    options.transport = transport;
    options.provider = provider;
    options.shared_memory = shared_memory;
    options.path = path;
    return options;
  }
  [[nodiscard]] bool reads() const { return path == "direct"; }
  [[nodiscard]] bool packed() const { return !reads() && !mapped; }

  std::string name;
  std::string reported;  // A pattern for Pull::transport.
  std::string transport;
  std::string provider{};
  bool shared_memory = true;
  std::string path = "auto";
  bool mapped = false;  // The caches are kvlane's own.
  bool gpu = false;     // They are on one.
};

inline std::ostream& operator<<(std::ostream& out, const Route& route) { return out << route.name; }

inline std::vector<Route> routes() {
  std::vector<Route> all{
      {"ucx_ring", "ucx shared memory", "ucx"},
      {"ucx_tcp", "ucx tcp/lo", "ucx", "", false},
      {"ucx_shared_memory_direct", "ucx (cma|sysv|posix)/memory.* direct", "ucx", "", true,
       "direct"},
      {"ucx_tcp_direct", "ucx tcp/lo direct", "ucx", "", false, "direct"},
      {"ucx_mapped", "mapped memory", "ucx", "", true, "auto", true},
      {"libfabric_ring", "libfabric shared memory", "libfabric"},
      {"libfabric_tcp", "libfabric tcp/lo", "libfabric", "tcp", false},
      {"libfabric_shm", "libfabric shm/shm", "libfabric", "shm"},
      {"libfabric_tcp_direct", "libfabric tcp/lo direct", "libfabric", "tcp", false, "direct"},
      {"libfabric_shm_direct", "libfabric shm/shm direct", "libfabric", "shm", true, "direct"},
      {"libfabric_mapped", "mapped memory", "libfabric", "", true, "auto", true}};
  std::erase_if(all, [](const Route& route) { return !is_built_in(route.transport); });
  return all;
}

inline std::vector<Route> gpu_routes() {
  std::vector<Route> all{
      {"gpu_ring", "ucx device memory", "ucx", "", true, "auto", false, true},
      {"gpu_mapped", "mapped device memory", "ucx", "", true, "auto", true, true},
      {"gpu_ucx_tcp", "ucx tcp/lo", "ucx", "", false, "auto", false, true},
      {"gpu_libfabric_tcp", "libfabric tcp/lo", "libfabric", "tcp", false, "auto", false, true}};
  std::erase_if(all, [](const Route& route) { return !is_built_in(route.transport); });
  return all;
}

}  // namespace kvlane::test
