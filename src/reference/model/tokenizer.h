// Byte-level BPE, from a model's tokenizer.json. Any thread may use it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "reference/model/added_tokens.h"
#include "reference/model/bpe.h"
#include "reference/model/splitter.h"

namespace kvlane::model {

class Tokenizer {
 public:
  // Other kinds of tokenizer are refused by name.
  static Result<Tokenizer> load(const std::filesystem::path& folder);

  // The text must be UTF-8. With `framed`, the model's own tokens go around it, such as a BOS.
  Result<std::vector<std::int64_t>> encode(std::string_view text, bool framed) const;
  // Perhaps only part of a character; empty for an id that has no token.
  [[nodiscard]] std::string_view bytes_of(std::int64_t id) const;
  [[nodiscard]] bool is_special(std::int64_t id) const { return special_.contains(id); }
  [[nodiscard]] std::size_t longest_token_bytes() const { return longest_; }

 private:
  static Result<Tokenizer> parse(const nlohmann::json& json, bool splits_special);
  Result<> add_token(const nlohmann::json& token);
  Result<> add_frame(const nlohmann::json& processor);
  void name(std::int64_t id, std::string bytes);

  Splitter splitter_;
  Bpe bpe_;
  AddedTokens raw_;
  AddedTokens normalized_;
  std::vector<std::int64_t> before_;
  std::vector<std::int64_t> after_;
  std::vector<std::string> bytes_;
  std::set<std::int64_t> special_;
  std::size_t longest_ = 1;
  bool splits_special_ = false;  // A special token in a text is read as plain text.
};

}  // namespace kvlane::model
