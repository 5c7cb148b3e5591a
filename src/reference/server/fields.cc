#include "reference/server/fields.h"

#include <algorithm>

#include "core/error.h"

namespace kvlane::server {
namespace {

// Ignoring one of these would give an answer that the client didn't ask for. Each has the values,
// beside null and empty ones, with which it asks for nothing.
const Json& unsupported_fields() {
  static const Json fields = Json::parse(R"({
    "audio": [], "best_of": [1], "frequency_penalty": [0], "function_call": ["none", "auto"],
    "functions": [], "logit_bias": [], "modalities": [["text"]], "moderation": [],
    "presence_penalty": [0], "reasoning_effort": ["none"], "response_format": [{"type": "text"}],
    "suffix": [""], "tool_choice": ["none", "auto"], "tools": [], "verbosity": ["medium"],
    "web_search_options": [],

    "add_generation_prompt": [true], "allowed_token_ids": [], "bad_words": [], "chat_template": [],
    "continue_final_message": [false], "documents": [], "guided_choice": [], "guided_grammar": [],
    "guided_json": [], "guided_regex": [], "include_stop_str_in_output": [false],
    "logits_processors": [], "logprob_token_ids": [], "min_p": [0], "prompt_embeds": [],
    "prompt_logprobs": [], "repetition_detection": [], "repetition_penalty": [1],
    "structural_tag": [], "structured_outputs": [], "thinking_token_budget": [],
    "truncate_prompt_tokens": [], "use_beam_search": [false]})");
  return fields;
}

}  // namespace

const Json& Fields::holding(std::string_view key) {
  blame(key);
  return body_;
}

const Json& Fields::operator[](std::string_view key) { return field(holding(key), key); }

Result<bool> Fields::flag(std::string_view key, bool fallback) {
  return get_flag(holding(key), key, fallback);
}

Result<std::int64_t> Fields::integer(std::string_view key, std::int64_t least, std::int64_t most,
                                     std::int64_t fallback) {
  return get_integer(holding(key), key, least, most, fallback);
}

Result<double> Fields::real(std::string_view key, double most, double fallback) {
  const Json& value = (*this)[key];
  if (value.is_null()) return fallback;
  if (value.is_number() && value >= 0 && value <= most) return value.get<double>();
  return invalid("{} must be a number from 0 to {}, not {}", key, most, excerpt(value));
}

Result<bool> Fields::flag_in(std::string_view object, std::string_view key) {
  const Json& outer = (*this)[object];
  if (!outer.is_null() && !outer.is_object())
    return invalid("{} must be an object, not {}", object, excerpt(outer));
  blame(fmt::format("{}.{}", object, key));
  return get_flag(outer, key, false);
}

Result<> Fields::refuse_unsupported(bool chat) {
  for (const auto& [key, harmless] : unsupported_fields().items()) {
    const Json& value = (*this)[key];
    // Clients send an empty list or object for nothing, except that one turns the search on.
    const bool nothing = key == "web_search_options" ? value.is_null() : value.empty();
    if (nothing || std::ranges::count(harmless, value) != 0) continue;
    return fail(ErrorKind::unsupported, "{} is not supported, but is {}", key, excerpt(value));
  }
  KVLANE_ASSIGN(const bool echo, flag("echo", false));
  if (chat && echo) return fail(ErrorKind::unsupported, "echo is not supported in a chat");
  return {};
}

}  // namespace kvlane::server
