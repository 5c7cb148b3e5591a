#pragma once

#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "kvlane/result.h"

struct pcre2_real_code_8;

namespace kvlane::weights {

// An ignore list, or a list of targets. An entry is one of:
//   whole dot-separated components, anywhere in a name: "lm_head", "layers.0", "mlp.gate"
//   a glob for a name or its parent:                    "*.self_attn"
//   a regular expression, anchored at the start:        "re:.*gate$"
//   the class of every module:                          "Linear"
class NameList {
 public:
  Result<> add(const std::vector<std::string>& entries);

  [[nodiscard]] bool empty() const;
  [[nodiscard]] bool names_all() const { return all_; }
  [[nodiscard]] bool matches(const std::string& module) const;

 private:
  bool all_ = false;
  std::set<std::string, std::less<>> components_;
  std::vector<std::string> globs_;
  std::vector<std::shared_ptr<pcre2_real_code_8>> patterns_;
};

}  // namespace kvlane::weights
