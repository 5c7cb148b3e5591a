// The body of a request for new weights, checked.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "kvlane/weights.h"
#include "reference/server/task.h"

namespace kvlane::server {

struct WeightsUpdate {
  // `root` is the server's update_root, or empty. A folder that isn't under it is `denied`.
  static Result<WeightsUpdate> parse(std::string_view text, const std::filesystem::path& root);

  // For the log.
  [[nodiscard]] std::string origin() const;

  std::string version{};
  std::filesystem::path folder{};  // Either this, or the tickets.
  Tickets tickets{};
  PullWeightsOptions pull{};
};

}  // namespace kvlane::server
