// The subcommands, but for bench and serve. Each prints its result to standard output.
#pragma once

#include <string>

#include "kvlane/result.h"
#include "kvlane/weights.h"

namespace kvlane::cli {

struct WeightsOptions {
  std::string folder{};
  ShardOptions shard{};
  std::string fp8_dtype{};
  std::string out{};
  bool json = false;
  bool quiet = false;
};

Result<> demo();
Result<> doctor();
Result<> inspect_weights(const WeightsOptions& options);
Result<> quantize_weights(const WeightsOptions& options);
Result<> shard_weights(const WeightsOptions& options);

}  // namespace kvlane::cli
