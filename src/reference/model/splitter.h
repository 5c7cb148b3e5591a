// A tokenizer's normalizer and pre-tokenizer: from text to the words that BPE works on.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "kvlane/result.h"

struct pcre2_real_code_8;

namespace kvlane::model {

// All text is well-formed UTF-8.
class Splitter {
 public:
  // From the whole of tokenizer.json.
  static Result<Splitter> parse(const nlohmann::json& tokenizer);

  [[nodiscard]] std::string normalize(std::string_view text) const;
  Result<std::vector<std::string>> split(std::string_view text) const;

 private:
  // Every kind of pre-tokenizer is a pattern, whose matches become words of their own.
  struct Step {
    std::shared_ptr<pcre2_real_code_8> pattern{};  // Null: it splits nothing.
    bool keeps_gaps = true;
    bool adds_space = false;
  };

  Result<> add_normalizer(const nlohmann::json& normalizer);
  Result<> add_step(const nlohmann::json& step);
  static Result<> apply(const Step& step, std::string text, std::vector<std::string>& words);

  std::vector<int> forms_;  // utf8proc's options.
  std::vector<Step> steps_;
  bool byte_level_ = false;
};

// How many bytes of Unicode's white space the text starts or ends with.
std::size_t leading_space(std::string_view text);
std::size_t trailing_space(std::string_view text);

}  // namespace kvlane::model
