#include "tests/transport/conformance.h"

#include <csignal>

#include "tests/support/routes.h"
#include "tests/transport/strict_provider.h"

namespace kvlane::test {
namespace {

std::vector<Carrier> carriers() {
  std::vector<Carrier> all{
      {"ucx_ring", "ucx shared memory", "ucx", "", true, true},
      {.name = "ucx_tcp",
       .reported = "ucx tcp/lo",
       .library = "ucx",
       .shared_memory = false,
       .keyless = true},
      // Peers that could share a ring but don't. The receiver then fetches each chunk, as over
      // RDMA.
      {"ucx_shared_memory", "ucx (cma|sysv|posix)/memory.*", "ucx"},
      {"libfabric_ring", "libfabric shared memory", "libfabric", "", true, true},
      {.name = "libfabric_tcp",
       .reported = "libfabric tcp/lo",
       .library = "libfabric",
       .provider = "tcp",
       .keyless = true},
      {.name = "libfabric_tcp_plain",
       .reported = "libfabric tcp/lo",
       .library = "libfabric",
       .provider = "tcp",
       .plain = true},
      {"libfabric_shm", "libfabric shm/shm", "libfabric", "shm", true, false, false},
      {"strict_verbs", "libfabric verbs/strict", "libfabric", "verbs", true, false, false, true},
      {"strict_cxi", "libfabric cxi/strict", "libfabric", "cxi", true, false, false, true}};
  if (const std::vector<std::string> cards = rdma_cards(); !cards.empty()) {
    all = {{.name = "ucx_verbs",
            .reported = "ucx rc_verbs/" + cards[0],
            .library = "ucx",
            .shared_memory = false,
            .device = cards[0]},
           {.name = "libfabric_verbs",
            .reported = "libfabric verbs/" + without_port(cards[0]),
            .library = "libfabric",
            .provider = "verbs",
            .shared_memory = false,
            .device = cards[0],
            .keyless = true}};
  }
  std::erase_if(all, [](const Carrier& carrier) { return !is_built_in(carrier.library); });
  return all;
}

}  // namespace

std::unique_ptr<Transport> Conformance::make_transport(transport::Options options) {
  std::ignore = std::signal(SIGPIPE, SIG_IGN);  // As a lane's thread blocks it.
  options.shared_memory = GetParam().shared_memory;
  options.provider = GetParam().provider;
  if (!GetParam().device.empty()) options.devices = {GetParam().device};
#ifdef KVLANE_HAS_LIBFABRIC
  if (GetParam().strict) return must(make_strict_transport(options));
#endif
  return must(transport::create(GetParam().library, options));
}

INSTANTIATE_TEST_SUITE_P(Transports, Conformance, testing::ValuesIn(carriers()),
                         testing::PrintToStringParamName());

}  // namespace kvlane::test
