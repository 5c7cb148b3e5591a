// Byte-pair encoding of one word.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "kvlane/result.h"

namespace kvlane::model {

inline constexpr std::int64_t kMaxTokenId = (1 << 22) - 1;

class Bpe {
 public:
  // From the "model" of tokenizer.json.
  static Result<Bpe> parse(const nlohmann::json& model);

  void encode(const std::string& word, std::vector<std::int64_t>& ids) const;
  // Each token's bytes, and its id.
  [[nodiscard]] const std::unordered_map<std::string, std::int32_t>& vocabulary() const {
    return ids_;
  }

 private:
  struct Merge {
    std::int32_t rank;
    std::int32_t id;
  };
  static std::int64_t key(std::int64_t left, std::int64_t right) { return left << 32 | right; }

  Result<> add_merge(const nlohmann::json& merge, std::int32_t rank);
  [[nodiscard]] std::vector<std::int32_t> symbols_of(const std::string& word) const;

  std::unordered_map<std::string, std::int32_t> ids_;
  std::unordered_map<std::int64_t, Merge> merges_;
  std::optional<std::int32_t> unknown_;  // For a byte without a token, which is otherwise dropped.
  bool fuses_unknown_ = false;
  bool prefers_whole_words_ = false;
};

// A vocabulary spells each byte as a printable character. Other text stands for itself.
std::string bytes_of_spelling(std::string_view spelling);

}  // namespace kvlane::model
