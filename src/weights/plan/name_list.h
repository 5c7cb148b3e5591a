#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "kvlane/result.h"
#include "weights/plan/families.h"
#include "weights/plan/outlines.h"

struct pcre2_real_code_8;

namespace kvlane::weights {

// An ignore list, or a list of targets. An entry is one of:
//   whole dot-separated components, anywhere in a name: "lm_head", "layers.0", "mlp.gate"
//   a glob for a name or its parent:                    "*.self_attn"
//   a regular expression, anchored at the start:        "re:.*gate$"
//   the class of every module:                          "Linear"
// A name is tried only against the entries that come near it, so a long list costs little more.
class NameList {
 public:
  Result<> add(const std::vector<std::string>& entries);
  // An entry may then name a module under a checkpoint's prefix, in place of the tables'.
  void allow(const Renames& prefixes) { prefixes_ = prefixes; }

  [[nodiscard]] bool empty() const { return entries_.empty(); }
  [[nodiscard]] bool names_all() const { return entries_.contains("Linear"); }
  [[nodiscard]] bool matches(const std::string& module) const;
  // Of the entries that match, the least in compressed-tensors' order: names, then patterns, then
  // the class, and within each by their text.
  using Match = std::pair<int, std::string_view>;
  [[nodiscard]] std::optional<Match> closest(const std::string& module) const;

  using Entries = std::set<std::string, std::less<>>;
  [[nodiscard]] const Entries& entries() const { return entries_; }
  // Removes from `entries` those that match.
  void strike(const std::string& module, Entries& entries) const;

 private:
  struct Pattern {
    std::string entry;
    std::shared_ptr<pcre2_real_code_8> code;  // Null for a glob.
  };

  [[nodiscard]] std::vector<std::string_view> matching(const std::string& module) const;
  void add_matching(const std::string& module, std::vector<std::string_view>& found) const;

  Renames prefixes_;
  Entries entries_;
  std::multimap<std::string, std::string, std::less<>> components_;  // To their entries.
  std::vector<Pattern> patterns_;
  Outlines outlines_;  // Of the patterns, by their numbers.
};

}  // namespace kvlane::weights
