#include "transport/ucx/traits.h"

#include <fmt/core.h>

namespace kvlane::transport::ucx {
namespace {

void join(std::string& devices, const std::string& device) {
  if (fmt::format("+{}+", devices).find(fmt::format("+{}+", device)) == std::string::npos)
    devices += devices.empty() ? device : fmt::format("+{}", device);
}

}  // namespace

Endpoint::Traits traits_of(ucp_ep_h endpoint) {
  return traits_in(printed_words([&](FILE* to) { ucp_ep_print_info(endpoint, to); }));
}

Endpoint::Traits traits_in(const std::vector<std::vector<std::string>>& lines) {
  std::string reads;
  std::string segments;
  bool emulates = true;
  // "#  lane[0]:  1:tcp/lo.0 md[1] -> md[1]/tcp/sysdev[255] rma_bw#0 am"
  for (const auto& words : lines) {
    if (words.size() < 3 || !words[1].starts_with("lane[")) continue;
    const std::size_t begin = words[2].find(':') + 1;
    const std::string device = words[2].substr(begin, words[2].rfind('.') - begin);
    // Those serve only a GPU's memory, which kvlane gives to cards alone.
    if (device.starts_with("cuda_") || device.starts_with("gdr_")) continue;
    for (const std::string& use : words) {
      if (use.starts_with("rma_bw")) {
        join(reads, device);
        // Shared memory reaches only what UCX has allocated itself.
        emulates &= device.starts_with("tcp/") || device.starts_with("sysv/") ||
                    device.starts_with("posix/") || device.starts_with("self/");
      }
      if (use == "am" || use.starts_with("am_bw")) join(segments, device);
    }
  }
  const auto reads_by = [&](const char* kind) { return reads.find(kind) != std::string::npos; };
  const std::string& route = reads.empty() || reads.starts_with("tcp/") ? segments : reads;
  return {.route = route,
          .hardware = reads_by("rc_") || reads_by("dc_"),
          .cma = reads_by("cma/"),
          .pushes = route.starts_with("tcp/"),
          .emulates_reads = emulates};
}

}  // namespace kvlane::transport::ucx
