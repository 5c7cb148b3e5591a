#include "reference/server/request.h"

#include <algorithm>

#include "core/error.h"
#include "core/random.h"
#include "core/text.h"
#include "reference/server/fields.h"

namespace kvlane::server {
namespace {

constexpr std::int64_t kMaxChoices = 256;
constexpr std::int64_t kMaxLogprobs = 20;
constexpr std::int64_t kMaxScores = 1 << 21;
constexpr std::int64_t kMaxStops = 64;
constexpr std::int64_t kMaxMessages = 4096;
constexpr std::int64_t kMaxCount = std::int64_t{1} << 40;

Result<Sampling> read_sampling(Fields& body) {
  Sampling sampling;
  KVLANE_ASSIGN(sampling.temperature, body.real("temperature", 100, 1));
  KVLANE_ASSIGN(sampling.top_p, body.real("top_p", 1, 1));
  KVLANE_ASSIGN(sampling.top_k, body.integer("top_k", -1, kMaxCount, 0));
  const Json& seed = body["seed"];
  if (!seed.is_null() && !seed.is_number_integer())
    return invalid("seed must be a whole number, not {}", excerpt(seed));
  sampling.seed = seed.is_null() ? secure_random() : seed.get<std::uint64_t>();
  return sampling;
}

Result<Tokens> encode(std::string_view text, bool framed, const Served& served) {
  if (!served.tokenizer)
    return fail(ErrorKind::unsupported, "{}; send token ids", served.tokenizer.error().message);
  // So that no time goes into one that can't fit. Normalizing may shorten a text, but not by more.
  if (text.size() > 4 * served.context * served.tokenizer->longest_token_bytes())
    return invalid("the prompt of {} bytes is longer than the context of {} tokens", text.size(),
                   served.context);
  return served.tokenizer->encode(text, framed);
}

Result<Tokens> read_prompt(const Json& prompt, bool framed, const Served& served) {
  if (prompt.is_string()) return encode(prompt.get_ref<const std::string&>(), framed, served);
  if (!prompt.is_array()) return invalid("prompt must be text, token ids, or a list of either");
  Tokens tokens;
  for (const Json& id : prompt) {
    KVLANE_ASSIGN(tokens.emplace_back(), to_integer(id, "a token id", 0, served.vocabulary - 1));
  }
  return tokens;
}

Result<std::string> read_content(const Json& content) {
  if (content.is_null()) return std::string();
  if (content.is_string()) return content.get<std::string>();
  if (!content.is_array()) return invalid("content must be text, or a list of text parts");
  std::string text;
  for (const Json& part : content) {
    if (field(part, "type") != "text")
      return fail(ErrorKind::unsupported, "content of the type {} is not supported",
                  excerpt(field(part, "type")));
    KVLANE_ASSIGN(const std::string more, get_text(part, "text"));
    text += (&part == &content[0] ? "" : "\n") + more;
  }
  return text;
}

Result<model::ChatMessage> read_message(const Json& message) {
  KVLANE_ASSIGN(std::string role, get_text(message, "role"));
  if (role == "developer") role = "system";
  if (role != "system" && role != "user" && role != "assistant")
    return fail(ErrorKind::unsupported,
                "a message's role must be system, user or assistant; one is {}", quote(role));
  for (const char* key : {"tool_calls", "function_call", "audio", "refusal"}) {
    const Json& value = field(message, key);
    if (value.is_string() ? !value.get_ref<const std::string&>().empty() : !value.empty())
      return fail(ErrorKind::unsupported, "a message with {} is not supported", key);
  }
  KVLANE_ASSIGN(std::string content, read_content(field(message, "content")));
  KVLANE_ASSIGN(const std::string older, get_text(message, "reasoning_content", ""));
  KVLANE_ASSIGN(std::string reasoning, get_text(message, "reasoning", older));
  return model::ChatMessage{std::move(role), std::move(content), std::move(reasoning)};
}

// The variables that the client gives the chat template.
Result<Json> read_template_settings(Fields& body) {
  KVLANE_TRY(body.flag_in("chat_template_kwargs", "enable_thinking"));
  Json settings = Json::object();
  if (body["reasoning_effort"] == "none") settings["enable_thinking"] = false;
  for (const auto& [key, value] : body["chat_template_kwargs"].items()) {
    if (value.empty()) continue;
    if (value.is_structured() || key == "messages")
      return fail(ErrorKind::unsupported,
                  "chat_template_kwargs takes text, numbers and flags, but has {}", quote(key));
    settings[key] = value;
  }
  return settings;
}

Result<Tokens> read_chat(Fields& body, bool framed, const Served& served) {
  KVLANE_ASSIGN(const Json settings, read_template_settings(body));
  const Json& given = body["messages"];
  if (!served.chat)
    return fail(ErrorKind::unsupported, "{}; use /v1/completions", served.chat.error().message);
  if (!given.is_array() || given.empty() || std::ssize(given) > kMaxMessages)
    return invalid("messages must be a list of 1 to {}", kMaxMessages);
  std::vector<model::ChatMessage> messages;
  for (const Json& message : given) {
    KVLANE_ASSIGN(messages.emplace_back(), read_message(message));
  }
  KVLANE_ASSIGN(const std::string text, served.chat->render(messages, settings));
  return encode(text, framed, served);
}

Result<std::vector<Tokens>> read_prompts(Fields& body, bool chat, const Served& served) {
  std::vector<Tokens> prompts;
  // A chat's template brings the tokens that it needs.
  KVLANE_ASSIGN(const bool framed, body.flag("add_special_tokens", !chat));
  const Json& given = body["prompt"];
  if (chat || !given.is_array() || given.empty() || given[0].is_number()) {
    KVLANE_ASSIGN(prompts.emplace_back(),
                  chat ? read_chat(body, framed, served) : read_prompt(given, framed, served));
    return prompts;
  }
  KVLANE_TRY(check_range("the number of prompts", std::ssize(given), 1, kMaxChoices));
  for (const Json& prompt : given) {
    KVLANE_ASSIGN(prompts.emplace_back(), read_prompt(prompt, framed, served));
    if (std::ssize(prompts.back()) > served.context) break;  // It will be refused.
  }
  return prompts;
}

Result<Format> read_format(Fields& body, bool chat, const Served& served) {
  Format format{.chat = chat};
  KVLANE_ASSIGN(format.stream, body.flag("stream", false));
  KVLANE_ASSIGN(format.stream_usage, body.flag_in("stream_options", "include_usage"));
  KVLANE_ASSIGN(format.echo, body.flag("echo", false));
  const Json& logprobs = body["logprobs"];
  KVLANE_ASSIGN(format.logprobs,
                chat ? body.flag("logprobs", false) : !logprobs.is_null() && logprobs != false);
  KVLANE_ASSIGN(format.token_ids, body.flag("return_token_ids", false));
  KVLANE_ASSIGN(format.ids_as_tokens, body.flag("return_tokens_as_token_ids", false));
  KVLANE_ASSIGN(const bool skips, body.flag("skip_special_tokens", true));
  format.special_tokens = !skips;
  format.token_ids |= !served.tokenizer;
  format.ids_as_tokens |= !served.tokenizer;
  KVLANE_ASSIGN(format.stops, get_texts(body.holding("stop"), "stop"));
  std::erase(format.stops, "");
  KVLANE_TRY(check_range("the number of stop strings", std::ssize(format.stops), 0, kMaxStops));
  for (const std::string& stop : format.stops) KVLANE_TRY(check_label("a stop string", stop));
  if (!format.stops.empty() && !served.tokenizer)
    return fail(ErrorKind::unsupported, "{}, so stop strings can't be found",
                served.tokenizer.error().message);
  return format;
}

// What all of a request's tasks have in common.
Result<Task> read_task(Fields& body, const Format& format, const Served& served) {
  Task task;
  KVLANE_ASSIGN(task.sampling, read_sampling(body));
  KVLANE_ASSIGN(task.min_tokens, body.integer("min_tokens", 0, kMaxCount, 0));
  if (format.chat || format.logprobs) {
    KVLANE_ASSIGN(task.top_logprobs,
                  body.integer(format.chat ? "top_logprobs" : "logprobs", 0, kMaxLogprobs, 0));
  }
  if (task.top_logprobs != 0 && !format.logprobs)
    return invalid("top_logprobs needs logprobs to be true");
  task.scores_prompt = format.echo && format.logprobs;
  KVLANE_ASSIGN(task.stop_tokens, get_integers(body.holding("stop_token_ids"), "stop_token_ids", 0,
                                               served.vocabulary - 1));
  KVLANE_TRY(
      check_range("the number of stop_token_ids", std::ssize(task.stop_tokens), 0, kMaxStops));
  KVLANE_ASSIGN(const bool endless, body.flag("ignore_eos", false));
  if (!endless)
    task.stop_tokens.insert(task.stop_tokens.end(), served.end_tokens.begin(),
                            served.end_tokens.end());

  KVLANE_ASSIGN(task.offers, body.flag_in("kv_transfer_params", "do_remote_decode"));
  KVLANE_ASSIGN(const bool pulls, body.flag_in("kv_transfer_params", "do_remote_prefill"));
  if (pulls) task.tickets.emplace();
  if (served.role == (task.offers ? "decode" : "") || served.role == (pulls ? "prefill" : "")) {
    body.blame("kv_transfer_params");
    return invalid("this server's role is {}, so kv_transfer_params can't ask it to do_remote_{}",
                   served.role, served.role);
  }
  return task;
}

Result<std::int64_t> read_max_tokens(Fields& body, bool chat, const Tokens& prompt,
                                     const Served& served) {
  const char* const source = chat ? "messages" : "prompt";
  body.blame(source);
  if (prompt.empty()) return invalid("the prompt has no tokens");
  if (std::ranges::max(prompt) >= served.vocabulary)
    return invalid("the prompt has a token that the model lacks");
  const std::int64_t room = served.context - std::ssize(prompt);
  const std::int64_t fallback = std::clamp<std::int64_t>(room, 1, chat ? 1024 : 16);
  KVLANE_ASSIGN(const std::int64_t older, body.integer("max_tokens", 0, kMaxCount, fallback));
  KVLANE_ASSIGN(const std::int64_t wanted,
                body.integer("max_completion_tokens", 0, kMaxCount, older));
  if (wanted <= room) return wanted;
  if (body["max_completion_tokens"].is_null()) body.blame("max_tokens");
  if (room < 1) body.blame(source);
  return invalid(
      "the maximum context length is {} tokens, but the prompt has {} and max_tokens is {}",
      served.context, prompt.size(), wanted);
}

// Tickets that aren't there make a hand-off that fails, not a request that is wrong.
Tickets read_tickets(const Json& transfer, std::size_t index) {
  const Json& all = field(transfer, "kvlane_tickets");
  Tickets tickets;
  if (!all.is_array() || index >= all.size()) return tickets;
  for (const Json& ticket : all[index])
    tickets.push_back(ticket.is_string() ? ticket.get<std::string>() : "");
  return tickets;
}

Result<Request> read_request(Fields& body, bool chat, const Served& served) {
  KVLANE_ASSIGN(const std::string name, get_text(body.holding("model"), "model", served.name));
  if (!served.any_name && name != served.name)
    return fail(ErrorKind::mismatch, "the model {} does not exist; this server has {}", quote(name),
                quote(served.name));
  KVLANE_TRY(body.refuse_unsupported(chat));

  Request request;
  KVLANE_ASSIGN(request.format, read_format(body, chat, served));
  KVLANE_ASSIGN(const Task common, read_task(body, request.format, served));
  KVLANE_ASSIGN(const auto prompts, read_prompts(body, chat, served));
  KVLANE_ASSIGN(const std::int64_t samples,
                body.integer("n", 1, kMaxChoices / std::ssize(prompts), 1));
  std::int64_t scores = 0;
  for (const Tokens& prompt : prompts) {
    KVLANE_ASSIGN(const std::int64_t max_tokens, read_max_tokens(body, chat, prompt, served));
    scores += samples * (max_tokens + (common.scores_prompt ? std::ssize(prompt) : 0)) *
              (common.top_logprobs + 1);
    body.blame("logprobs");
    if (request.format.logprobs && scores > kMaxScores)
      return invalid("the answer could hold more than {} log-probabilities; ask for fewer",
                     kMaxScores);
    request.prompt_tokens += std::ssize(prompt);
    for (std::int64_t sample = 0; sample < samples; ++sample) {
      Task& task = request.tasks.emplace_back(common);
      task.index = request.tasks.size() - 1;
      task.prompt = prompt;
      task.max_tokens = max_tokens;
      task.sampling.seed += sample * 0x9E3779B97F4A7C15;
      // A lone token has no KV before it.
      if (task.tickets)
        task.tickets = prompt.size() > 1
                           ? std::optional(read_tickets(body["kv_transfer_params"], task.index))
                           : std::nullopt;
    }
  }
  return request;
}

}  // namespace

tl::expected<Request, Refusal> Request::parse(std::string_view text, bool chat,
                                              const Served& served) {
  const auto json = within("the body", parse_object(text));
  if (!json) return tl::unexpected(Refusal{json.error(), ""});
  Fields body(*json);
  auto request = read_request(body, chat, served);
  if (!request) return tl::unexpected(Refusal{request.error(), body.param()});
  return std::move(*request);
}

std::vector<Tickets> tickets_in(std::string_view text) {
  std::vector<Tickets> all;
  const auto body = parse_object(text);
  for (std::int64_t index = 0; body && index < kMaxChoices; ++index) {
    if (Tickets tickets = read_tickets(field(*body, "kv_transfer_params"), index); !tickets.empty())
      all.push_back(std::move(tickets));
  }
  return all;
}

}  // namespace kvlane::server
