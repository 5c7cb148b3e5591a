#include "reference/model/added_tokens.h"

#include "reference/model/splitter.h"

namespace kvlane::model {

void AddedTokens::add(const std::string& text, const Token& token) {
  if (text.empty()) return;
  tokens_[text] = token;
  lengths_.insert(text.size());
  first_bytes_.set(static_cast<std::uint8_t>(text[0]));
}

std::vector<AddedTokens::Fragment> AddedTokens::find_in(std::string_view text) const {
  std::vector<Fragment> fragments;
  for (std::size_t at = 0; at < text.size();) {
    auto found = tokens_.end();
    if (first_bytes_.test(static_cast<std::uint8_t>(text[at]))) {
      for (auto length = lengths_.begin(); length != lengths_.end() && found == tokens_.end();
           ++length)
        found = tokens_.find(text.substr(at, *length));
    }
    if (found == tokens_.end()) {
      ++at;
      continue;
    }
    const auto& [spelling, token] = *found;
    std::string_view before = text.substr(0, at);
    if (token.takes_space_before) before.remove_suffix(trailing_space(before));
    if (!before.empty()) fragments.push_back({before});
    fragments.push_back({spelling, token.id});
    text.remove_prefix(at + spelling.size());
    if (token.takes_space_after) text.remove_prefix(leading_space(text));
    at = 0;
  }
  if (!text.empty()) fragments.push_back({text});
  return fragments;
}

}  // namespace kvlane::model
