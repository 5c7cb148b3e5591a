// A caller's ShardOptions, checked.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "kvlane/weights.h"
#include "weights/plan/modules.h"
#include "weights/plan/name_list.h"
#include "weights/plan/scheme.h"

namespace kvlane::weights {

enum class Execution : std::uint8_t { automatic, w8a8, weight_only };
enum class LayoutKind : std::uint8_t { automatic, plain, marlin };

// By enumerator. Shard files hold these words.
inline constexpr auto kExecutionNames =
    std::to_array<std::string_view>({"auto", "w8a8", "weight_only"});
inline constexpr auto kLayoutNames = std::to_array<std::string_view>({"auto", "plain", "marlin"});
// All but the last are in the order of Granularity.
inline constexpr auto kQuantizationNames =
    std::to_array<std::string_view>({"fp8_tensor", "fp8_channel", "fp8_block", "mxfp8", "fp8"});

struct Request {
  static Result<Request> parse(const ShardOptions& options);

  Ranks ranks;
  bool quantize = false;
  std::optional<Granularity> granularity;  // Unset: the checkpoint's, or else channel.
  NameList ignore;
  Execution execution = Execution::automatic;
  LayoutKind layout = LayoutKind::automatic;
  std::optional<int> compute_capability;
  DType fp8_dtype = DType::float8_e4m3fn;
};

// 0 means the default.
Result<int> count_threads(int asked);

}  // namespace kvlane::weights
