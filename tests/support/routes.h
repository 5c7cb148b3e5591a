// The ways that a hand-off can take in this build.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <ostream>
#include <sstream>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "kvlane/agent.h"
#include "transport/transport.h"

namespace kvlane::test {

inline bool is_built_in(std::string_view library) {
  return std::ranges::count(transport::names(), library) != 0;
}

// Those of `./dev test rdma`'s guest, as "rxe0:1". With any, the suites run on them alone.
inline std::vector<std::string> rdma_cards() {
  const char* setting = std::getenv("KVLANE_TEST_CARDS");
  std::istringstream names(setting == nullptr ? "" : setting);
  return {std::istream_iterator<std::string>(names), {}};
}

inline std::string without_port(const std::string& card) { return card.substr(0, card.find(':')); }

// Stretches the tests' times, for an emulated machine or for ThreadSanitizer.
inline int slowdown() {
#ifdef __SANITIZE_THREAD__
  return 5;
#else
  return rdma_cards().empty() ? 1 : 8;
#endif
}

struct Route {
  [[nodiscard]] AgentOptions apply(AgentOptions options) const {
    options.transport = transport;
    options.provider = provider;
    options.shared_memory = shared_memory;
    options.path = path;
    if (!devices.empty()) options.devices = {devices};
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
  bool mapped = false;    // The caches are kvlane's own.
  bool gpu = false;       // They are on one.
  std::string devices{};  // With commas between.
};

inline std::ostream& operator<<(std::ostream& out, const Route& route) { return out << route.name; }

// Each takes only cards, so one that fell back to TCP doesn't match its pattern.
inline std::vector<Route> rdma_routes(const std::vector<std::string>& cards) {
  std::vector<Route> all;
  for (const std::string library : {"ucx", "libfabric"}) {
    const std::string card = library == "ucx" ? "rc_verbs/[^+ ]+" : "verbs/[^+ ]+";
    all.push_back({.name = library + "_verbs",
                   .reported = fmt::format("{} {}", library, card),
                   .transport = library,
                   .shared_memory = false,
                   .devices = cards.front()});
    all.push_back({.name = library + "_verbs_two_cards_direct",
                   .reported = fmt::format(R"({0} {1}(\+{1})? direct)", library, card),
                   .transport = library,
                   .shared_memory = false,
                   .path = "direct",
                   .devices = cards.front() + "," + cards.back()});
  }
  return all;
}

inline std::vector<Route> routes() {
  if (!rdma_cards().empty()) return rdma_routes(rdma_cards());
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
