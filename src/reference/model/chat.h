// A ChatML model's chat template.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>

#include "reference/model/jinja.h"

namespace kvlane::model {

struct ChatMessage {
  std::string role;
  std::string content;
  std::string reasoning{};
};

class ChatTemplate {
 public:
  // From chat_template.jinja, or else tokenizer_config.json. Other formats are refused by name.
  static Result<ChatTemplate> load(const std::filesystem::path& folder);

  // The prompt for the assistant's next turn. `settings` is an object of further variables, such as
  // Qwen3's enable_thinking.
  Result<std::string> render(std::span<const ChatMessage> messages,
                             const nlohmann::json& settings) const;

 private:
  jinja::Template template_;
  std::map<std::string, std::string> special_tokens_;
};

}  // namespace kvlane::model
