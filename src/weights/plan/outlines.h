// Finds which of many globs and regular expressions may match a name, without trying each.
#pragma once

#include <cstddef>
#include <map>
#include <string_view>
#include <vector>

namespace kvlane::weights {

// A pattern's outline is its start, as far as that is plain characters and wildcards. Whatever the
// pattern matches begins with a match of the outline. The outlines share one trie.
class Outlines {
 public:
  void add_glob(std::string_view glob, std::size_t number);
  void add_regex(std::string_view regex, std::size_t number);
  // The numbers of those whose outline matches the start of `name`.
  [[nodiscard]] std::vector<std::size_t> find(std::string_view name) const;

 private:
  struct Node {
    std::map<char, std::size_t> next{};
    std::vector<std::size_t> numbers{};  // Of the outlines that end here.
    bool repeats = false;                // It stands for any run of characters.
  };

  void add(std::string_view outline, std::size_t number);

  std::vector<Node> nodes_{Node{}};
};

}  // namespace kvlane::weights
