#include "reference/model/chat.h"

#include <array>

#include "core/error.h"
#include "core/text.h"
#include "io/json.h"

namespace kvlane::model {
namespace {

constexpr std::int64_t kMaxTemplateBytes = 1 << 16;

Result<std::string> read_source(const std::filesystem::path& folder, const Json& config) {
  if (is_present(folder / "chat_template.jinja")) {
    KVLANE_ASSIGN(const auto file, File::open(folder / "chat_template.jinja"));
    KVLANE_ASSIGN(std::string text,
                  file.read_text(0, std::min(file.size(), 4 * kMaxTemplateBytes)));
    return to_utf8(std::move(text));
  }
  const Json& given = field(config, "chat_template");
  if (given.is_string()) return given.get<std::string>();
  for (const Json& named : given) {
    if (field(named, "name") == "default") return get_text(named, "template");
  }
  return fail(ErrorKind::unsupported, "the model has no chat template");
}

Error not_chatml(std::string_view source) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kFormats{
      {{"<|start_header_id|>", "Llama 3's"},
       {"[INST]", "Llama 2's and Mistral's"},
       {"<start_of_turn>", "Gemma's"},
       {"<|user|>", "Zephyr's"},
       {"<|im_sep|>", "Phi-4's"}}};
  for (const auto& [mark, format] : kFormats) {
    if (source.find(mark) != std::string_view::npos)
      return fail(ErrorKind::unsupported,
                  "the model's chat template is {}, with {}; only ChatML is supported", format,
                  mark);
  }
  return fail(ErrorKind::unsupported,
              "the model's chat template, which starts {}, is not ChatML; only that is supported",
              quote(source.substr(0, 60)));
}

}  // namespace

Result<ChatTemplate> ChatTemplate::load(const std::filesystem::path& folder) {
  Json config;
  if (is_present(folder / "tokenizer_config.json")) {
    KVLANE_ASSIGN(config, read_object(folder / "tokenizer_config.json"));
  }
  KVLANE_ASSIGN(const std::string source, read_source(folder, config));
  KVLANE_TRY(check_range("the chat template's length", std::ssize(source), 0, kMaxTemplateBytes));
  if (!is_utf8(source)) return invalid("the chat template is not UTF-8");
  if (source.find("<|im_start|>") == std::string::npos) return not_chatml(source);

  ChatTemplate chat;
  KVLANE_ASSIGN(chat.template_, within("the chat template", jinja::compile(source)));
  for (const char* key : {"bos_token", "eos_token", "pad_token", "unk_token"}) {
    const Json& token =
        field(config, key).is_object() ? field(config[key], "content") : field(config, key);
    if (token.is_string()) chat.special_tokens_[key] = token;
  }
  KVLANE_ASSIGN(const std::string probe,
                chat.render(std::array{ChatMessage{"user", "?"}}, Json::object()));
  if (probe.find("<|im_start|>user\n?<|im_end|>") == std::string::npos) return not_chatml(source);
  return chat;
}

Result<std::string> ChatTemplate::render(std::span<const ChatMessage> messages,
                                         const Json& settings) const {
  Json variables{{"messages", Json::array()},
                 {"add_generation_prompt", true},
                 {"tools", nullptr},
                 {"documents", nullptr}};
  for (const auto& [key, token] : special_tokens_) variables[key] = token;
  for (const auto& [role, content, reasoning] : messages) {
    Json& message = variables["messages"].emplace_back(Json{{"role", role}, {"content", content}});
    if (!reasoning.empty()) message["reasoning_content"] = reasoning;
  }
  variables.update(settings);
  return within("the chat template", template_(variables));
}

}  // namespace kvlane::model
