// Tokens that are found in the text before it is split, such as <|im_start|>.
#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace kvlane::model {

class AddedTokens {
 public:
  struct Token {
    std::int64_t id = 0;
    bool takes_space_before = false;
    bool takes_space_after = false;
  };
  // Text, or else a token.
  struct Fragment {
    std::string_view text;
    std::optional<std::int64_t> id{};
  };

  void add(const std::string& text, const Token& token);
  // Takes the leftmost, and of those the longest. No fragment's text is empty.
  [[nodiscard]] std::vector<Fragment> find_in(std::string_view text) const;

 private:
  std::map<std::string, Token, std::less<>> tokens_;
  std::set<std::size_t, std::greater<>> lengths_;
  std::bitset<256> first_bytes_;
};

}  // namespace kvlane::model
