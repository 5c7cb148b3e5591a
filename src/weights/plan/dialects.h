// What a checkpoint's config says of its quantization, in any of the ways to say it.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "io/file.h"
#include "kvlane/result.h"
#include "weights/plan/name_list.h"
#include "weights/plan/scheme.h"

namespace kvlane::weights {

// kvlane's own key in a compressed-tensors config, for Declared::shared_scales.
inline constexpr std::string_view kSharedScalesKey = "kvlane_shared_scales";

struct Declared {
  // From `config`, or else from the folder's hf_quant_config.json. Errors name the file.
  static Result<Declared> read(const nlohmann::json& config, const FilePath& folder);

  // Only compressed-tensors treats the output head as it does any other matrix. Others must name
  // it.
  [[nodiscard]] bool quantizes_head() const;

  struct Group {
    NameList targets;
    std::optional<Scheme> scheme;  // Unset: its targets are wide.
  };

  // The group with the closest target for any of those names of one matrix, or null.
  [[nodiscard]] const Group* group_of(std::span<const std::string> names) const;
  // Whether a group targets it by more than its class.
  [[nodiscard]] bool singles_out(const std::string& name) const;

  std::string dialect = "none";
  std::vector<Group> groups;
  NameList ignore;
  bool shared_scales = false;  // The members of a module repeat one per-tensor scale.
  bool kv_scales = false;
  bool kv_scales_per_head = false;
};

}  // namespace kvlane::weights
