// The modes of `kvlane bench`. Each prints its result to standard output.
#pragma once

#include <cstdint>
#include <string>

#include "bench/harness/pool.h"
#include "kvlane/agent.h"
#include "kvlane/result.h"

namespace kvlane::harness {

struct BenchOptions {
  std::string model = "llama-3.1-8b";
  std::string dtype{};  // Empty: the model's.
  std::int64_t block_size = 16;
  std::int64_t mib = 256;
  std::int64_t tokens = 0;  // 0: as many as make up `mib`.
  int rounds = 15;
  int threads = 0;  // For insert. 0: the library's default.
  bool json = false;
  bool soak = false;
  std::int64_t requests = 0;  // Of the soak or the trace. 0: 100,000, or all.
  std::string trace{};
  std::string listen{};
  std::string connect{};
  AgentOptions agent{};
};

Result<Workload> workload_of(const BenchOptions& options);

Result<> bench(const BenchOptions& options);
Result<> bench_listen(const BenchOptions& options);
Result<> bench_connect(const BenchOptions& options);
Result<> replay(const BenchOptions& options);
Result<> soak(const BenchOptions& options);

}  // namespace kvlane::harness
