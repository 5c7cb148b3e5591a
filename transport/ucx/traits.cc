#include "transport/ucx/traits.h"

#include <algorithm>
#include <array>

#include <fmt/core.h>

namespace kvlane::transport::ucx {
namespace {

// ucp_ep_attr_t as of UCX 1.14, which the oldest headers lack.
struct EndpointAttributes {
  struct Lane {
    const char* transport = "";
    const char* device = "";
  };

  std::uint64_t field_mask = 1 << 3;  // UCP_EP_ATTR_FIELD_TRANSPORTS
  std::array<char, UCP_ENTITY_NAME_MAX> name{};
  std::array<sockaddr_storage, 2> addresses{};
  Lane* lanes = nullptr;
  unsigned lane_count = 0;
  std::size_t lane_bytes = sizeof(Lane);
};

std::vector<std::string> queried_lanes(ucp_ep_h endpoint) {
  std::array<EndpointAttributes::Lane, 64> room;
  EndpointAttributes attributes{.lanes = room.data(), .lane_count = room.size()};
  std::vector<std::string> lanes;
  if (ucp_ep_query(endpoint, reinterpret_cast<ucp_ep_attr_t*>(&attributes)) != UCS_OK) return lanes;
  for (const auto& [transport, device] : std::span(room).first(attributes.lane_count))
    lanes.push_back(fmt::format("{}/{}", transport, device));
  return lanes;
}

std::vector<std::string> printed_lanes(ucp_ep_h endpoint) {
  std::vector<std::string> lanes;
  // "#  lane[0]:  1:tcp/lo.0 md[1] -> md[1]/tcp/sysdev[255] rma_bw#0 am"
  for (const auto& words : printed_words([&](FILE* to) { ucp_ep_print_info(endpoint, to); })) {
    if (words.size() < 3 || !words[1].starts_with("lane[")) continue;
    const std::size_t begin = words[2].find(':') + 1;
    lanes.push_back(words[2].substr(begin, words[2].rfind('.') - begin));
  }
  return lanes;
}

const std::string* first_of(std::span<const std::string> lanes,
                            std::initializer_list<std::string_view> kinds) {
  const auto found = std::ranges::find_first_of(
      lanes, kinds, [](std::string_view lane, auto kind) { return lane.starts_with(kind); });
  return found == lanes.end() ? nullptr : &*found;
}

}  // namespace

std::vector<std::string> lanes_of(ucp_ep_h endpoint, std::uint64_t version) {
  return version >= 1014 ? queried_lanes(endpoint) : printed_lanes(endpoint);
}

Endpoint::Traits traits_of(std::span<const std::string> lanes) {
  // Shared memory reaches only what UCX has allocated itself, and so does no reads.
  const std::string* reads = first_of(lanes, {"rc_", "dc_", "srd/", "cma/", "knem/", "xpmem/"});
  const std::string* carrier =
      reads != nullptr ? reads : first_of(lanes, {"sysv/", "posix/", "self/", "ud_", "tcp/"});
  if (carrier == nullptr)
    return {.route = "unknown", .cma = true, .pushes = true, .emulates_reads = true};
  return {.route = *carrier,
          .hardware = carrier->starts_with("rc_") || carrier->starts_with("dc_"),
          .cma = first_of(lanes, {"cma/"}) != nullptr,
          .pushes = carrier->starts_with("tcp/"),
          .emulates_reads = reads == nullptr};
}

}  // namespace kvlane::transport::ucx
