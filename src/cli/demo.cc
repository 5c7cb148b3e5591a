#include <unistd.h>

#include "bench/harness/process_pair.h"
#include "cli/commands.h"
#include "core/error.h"
#include "core/text.h"

namespace kvlane::cli {

Result<> demo() {
  harness::Workload workload{.tokens = 1024};
  KVLANE_ASSIGN(workload.geometry, harness::Geometry::load("llama-3.1-8b"));
  KVLANE_ASSIGN(const auto pair, harness::ProcessPair::start(workload));
  KVLANE_ASSIGN(const double contact_seconds, pair->make_contact({}));
  // The first of that size still pays for the pages of the buffers between the two.
  KVLANE_TRY(pair->hand_off({}, /*seed=*/1));
  KVLANE_ASSIGN(const harness::HandOff warm, pair->hand_off({}, /*seed=*/2));

  const harness::Geometry& geometry = workload.geometry;
  fmt::print("Handed a KV cache from prefill (process {}) to decode (process {}).\n\n",
             pair->prefill_pid(), getpid());
  fmt::print("  cache          {} tokens in the shape of {}, {}, synthetic values\n",
             workload.tokens, geometry.name, name(geometry.dtype));
  fmt::print("  size           {}, in {} scattered pieces of {}\n", format_bytes(workload.bytes()),
             workload.bytes() / workload.run_bytes(), format_bytes(workload.run_bytes()));
  fmt::print("  first contact  {:.1f} ms, once for each pair of processes\n",
             contact_seconds * 1e3);
  fmt::print("  warm hand-off  {:.1f} ms, {:.1f} GB/s\n", warm.seconds * 1e3,
             static_cast<double>(workload.bytes()) / warm.seconds / 1e9);
  fmt::print("  transport      {}\n", warm.transport);
  fmt::print("  verified       every byte, and that no other block was written\n");
  return {};
}

}  // namespace kvlane::cli
