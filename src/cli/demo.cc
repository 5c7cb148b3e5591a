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
  KVLANE_ASSIGN(const harness::HandOff done, pair->hand_off({}, /*seed=*/1));

  const harness::Geometry& geometry = workload.geometry;
  fmt::print("Handed a KV cache from prefill (process {}) to decode (process {}).\n\n",
             pair->prefill_pid(), getpid());
  fmt::print("  cache      {} tokens in the shape of {}, {}, synthetic values\n", workload.tokens,
             geometry.name, name(geometry.dtype));
  fmt::print("  size       {}, as {} scattered runs of {}\n", format_bytes(workload.bytes()),
             workload.bytes() / workload.run_bytes(), format_bytes(workload.run_bytes()));
  fmt::print("  time       {:.1f} ms with first contact, {:.1f} GB/s\n", done.seconds * 1e3,
             static_cast<double>(workload.bytes()) / done.seconds / 1e9);
  fmt::print("  transport  {}\n", done.transport);
  fmt::print("  verified   every byte, and that no other block was written\n");
  return {};
}

}  // namespace kvlane::cli
