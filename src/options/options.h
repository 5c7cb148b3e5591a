// Options as tables, from which Python's bindings, the flags and the TOML keys are all made.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kvlane/agent.h"

namespace kvlane {

struct Option {
  // As "--staging-bytes".
  [[nodiscard]] std::string flag() const;

  std::string_view key;
  std::variant<std::string*, std::int64_t*, std::optional<std::int64_t>*, double*, bool*,
               std::vector<std::string>*>
      value;
  std::string_view help;
  std::vector<std::string_view> choices{};  // Empty: any text.
  std::int64_t least = 1;                   // Of a whole number.
  std::int64_t most = std::int64_t{1} << 36;
  bool is_path = false;      // A file's name, which need not be UTF-8.
  bool tests_links = false;  // `kvlane bench` takes it too.
};

// Each row points into `agent`.
std::vector<Option> options_of(AgentOptions& agent);

}  // namespace kvlane
