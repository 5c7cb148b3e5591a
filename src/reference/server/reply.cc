#include "reference/server/reply.h"

#include <algorithm>
#include <atomic>
#include <ctime>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "reference/server/answer_text.h"

namespace kvlane::server {
namespace {

using Json = nlohmann::json;

std::string dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string error_body(int status, std::string_view code, const std::string& message,
                       std::string_view param = {}) {
  const char* type = status >= 500   ? "server_error"
                     : status == 429 ? "rate_limit_error"
                     : status == 401 ? "authentication_error"
                                     : "invalid_request_error";
  return dump({{"error",
                {{"message", message},
                 {"type", type},
                 {"param", param.empty() ? Json() : Json(param)},
                 {"code", code}}}});
}

class Reply final : public Listener {
 public:
  Reply(const Request& request, std::string id, const Served& served,
        std::shared_ptr<Exchange> exchange)
      : format_(request.format),
        id_(std::move(id)),
        served_(served),
        exchange_(std::move(exchange)),
        offers_(request.tasks.front().offers),
        prompt_tokens_(request.prompt_tokens),
        choices_(request.tasks.size(), Choice{AnswerText(format_.stops)}) {}

  [[nodiscard]] bool abandoned() const override { return failed_ || exchange_->gone(); }
  [[nodiscard]] bool answered() const override { return finished_ == choices_.size() && !failed_; }

  void on_start(const std::string& weights_version) override { version_ = weights_version; }

  void on_prompt(std::size_t index, const Tokens& prompt,
                 const std::vector<Scored>& scores) override {
    if (format_.chat && format_.stream) return send_roles(prompt);
    Choice& choice = choices_[index];
    choice.prompt = prompt;
    AnswerText echo({});
    for (std::size_t i = 0; format_.echo && i < prompt.size(); ++i) {
      if (format_.logprobs)
        choice.scores.push_back(
            {i == 0 ? Scored{prompt[0]} : scores[i - 1], echo.characters(), i != 0});
      choice.text += echo.add(bytes_of(prompt[i]));
    }
    choice.text += echo.flush();
    choice.echoed = echo.characters();
  }

  bool on_token(std::size_t index, const Scored& token, bool ends) override {
    Choice& choice = choices_[index];
    ++completion_tokens_;
    choice.tokens.push_back(token.token);
    if (format_.logprobs)
      choice.scores.push_back({token, choice.echoed + choice.stream.characters(), true});
    if (!ends) choice.text += choice.stream.add(bytes_of(token.token));
    if (format_.stream) send_chunk(envelope(Json::array({take(index)})));
    return choice.stream.stopped();
  }

  void on_finish(std::size_t index, const Finish& finish) override {
    Choice& choice = choices_[index];
    choice.text += choice.stream.flush();
    choice.finish = finish;
    pulled_tokens_ += finish.pulled_tokens;
    const bool last = ++finished_ == choices_.size();
    if (!format_.stream && !last) return;

    Json choices = Json::array();
    for (std::size_t i = 0; i < choices_.size(); ++i) {
      if (!format_.stream || i == index) choices.push_back(take(i));
    }
    Json body = envelope(std::move(choices));
    if (offers_ && last) body["kv_transfer_params"] = transfer_params();
    if (!format_.stream) {
      body["usage"] = usage();
      if (!failed_) exchange_->respond(200, "application/json", dump(body));
      return;
    }
    send_chunk(body);
    if (!last || failed_) return;
    if (format_.stream_usage) {
      body = envelope(Json::array());
      body["usage"] = usage();
      send_chunk(body);
    }
    exchange_->send_event("[DONE]", /*last=*/true);
  }

  void on_error(int status, std::string_view code, const std::string& message) override {
    if (finished_ == choices_.size() || failed_.exchange(true)) return;
    if (!streaming_) return respond_with_error(*exchange_, status, code, message);
    exchange_->send_event(error_body(status, code, message), /*last=*/false);
    exchange_->send_event("[DONE]", /*last=*/true);
  }

 private:
  struct Entry {
    Scored scored;
    std::int64_t offset;
    bool has_score;  // A prompt's first token has none.
  };
  // `text`, `tokens`, `scores` and `prompt` hold what has not been sent.
  struct Choice {
    AnswerText stream;
    std::string text{};
    std::int64_t echoed = 0;  // Characters.
    Tokens tokens{};
    std::vector<Entry> scores{};
    Tokens prompt{};
    std::optional<Finish> finish{};
  };

  [[nodiscard]] std::string_view bytes_of(std::int64_t token) const {
    const auto& tokenizer = served_.tokenizer;
    return tokenizer && (format_.special_tokens || !tokenizer->is_special(token))
               ? tokenizer->bytes_of(token)
               : "";
  }

  [[nodiscard]] std::string label_of(std::int64_t token) const {
    const std::string_view bytes = format_.ids_as_tokens ? "" : served_.tokenizer->bytes_of(token);
    if (bytes.empty()) return fmt::format("token_id:{}", token);
    return is_utf8(bytes) ? std::string(bytes) : "bytes:" + printable(bytes);
  }

  [[nodiscard]] Json chat_logprobs(const std::vector<Entry>& entries) const {
    const auto describe = [&](std::int64_t token, float logprob) {
      const std::string_view bytes = served_.tokenizer->bytes_of(token);
      return Json{{"token", label_of(token)},
                  {"logprob", logprob},
                  {"bytes", std::vector<std::uint8_t>(bytes.begin(), bytes.end())}};
    };
    Json content = Json::array();
    for (const Entry& entry : entries) {
      Json& top =
          content.emplace_back(describe(entry.scored.token, entry.scored.logprob))["top_logprobs"] =
              Json::array();
      for (const auto& [token, logprob] : entry.scored.top) top.push_back(describe(token, logprob));
    }
    return {{"content", content}, {"refusal", nullptr}};
  }

  [[nodiscard]] Json text_logprobs(const std::vector<Entry>& entries) const {
    Json lists;
    for (const char* key : {"tokens", "token_logprobs", "top_logprobs", "text_offset"})
      lists[key] = Json::array();
    for (const auto& [scored, offset, has_score] : entries) {
      Json top{{label_of(scored.token), scored.logprob}};
      for (const auto& [token, logprob] : scored.top) top[label_of(token)] = logprob;
      lists["tokens"].push_back(label_of(scored.token));
      lists["token_logprobs"].push_back(has_score ? Json(scored.logprob) : Json());
      lists["top_logprobs"].push_back(has_score ? top : Json());
      lists["text_offset"].push_back(offset);
    }
    return lists;
  }

  // What is new of a choice.
  Json take(std::size_t index) {
    Choice& choice = choices_[index];
    Json json{{"index", index}, {"logprobs", nullptr}, {"finish_reason", nullptr}};
    if (format_.chat) {
      Json& message = json[format_.stream ? "delta" : "message"] = {{"content", choice.text}};
      if (!choice.prompt.empty()) message.update({{"role", "assistant"}, {"refusal", nullptr}});
    } else {
      json["text"] = choice.text;
    }
    if (format_.logprobs)
      json["logprobs"] = format_.chat ? chat_logprobs(choice.scores) : text_logprobs(choice.scores);
    if (format_.token_ids) json["token_ids"] = choice.tokens;
    if (format_.token_ids && !choice.prompt.empty()) json["prompt_token_ids"] = choice.prompt;
    if (choice.finish)
      json["finish_reason"] = choice.finish->stopped || choice.stream.stopped() ? "stop" : "length";
    choice.text.clear();
    choice.tokens.clear();
    choice.scores.clear();
    choice.prompt.clear();
    return json;
  }

  [[nodiscard]] Json envelope(Json choices) const {
    const char* object = !format_.chat    ? "text_completion"
                         : format_.stream ? "chat.completion.chunk"
                                          : "chat.completion";
    Json body{{"id", id_}, {"object", object}, {"created", created_}, {"model", served_.name}};
    body["weights_version"] = version_;
    // A chat's choices share one prompt.
    for (Json& choice : choices) {
      if (!format_.chat || !choice.contains("prompt_token_ids")) continue;
      body["prompt_token_ids"] = std::move(choice["prompt_token_ids"]);
      choice.erase("prompt_token_ids");
    }
    body["choices"] = std::move(choices);
    if (format_.stream && format_.stream_usage) body["usage"] = nullptr;
    return body;
  }

  [[nodiscard]] Json usage() const {
    return {
        {"prompt_tokens", prompt_tokens_},
        {"completion_tokens", completion_tokens_},
        {"total_tokens", prompt_tokens_ + completion_tokens_},
        {"prompt_tokens_details", {{"cached_tokens", std::min(pulled_tokens_, prompt_tokens_)}}}};
  }

  [[nodiscard]] Json transfer_params() const {
    Json tickets = Json::array();
    for (const Choice& choice : choices_) tickets.push_back(choice.finish->tickets);
    return {{"do_remote_prefill", true}, {"do_remote_decode", false}, {"kvlane_tickets", tickets}};
  }

  // OpenAI's client takes a choice's first chunk for an empty one, and needs those in their order,
  // whichever choice starts first.
  void send_roles(const Tokens& prompt) {
    if (streaming_) return;
    for (std::size_t index = 0; index < choices_.size(); ++index) {
      choices_[index].prompt = prompt;
      send_chunk(envelope(Json::array({take(index)})));
    }
  }

  void send_chunk(const Json& chunk) {
    if (failed_) return;
    streaming_ = true;
    exchange_->send_event(dump(chunk), /*last=*/false);
  }

  Format format_;
  std::string id_;
  std::string version_;
  const Served& served_;
  std::shared_ptr<Exchange> exchange_;
  bool offers_;
  std::time_t created_ = std::time(nullptr);
  std::int64_t prompt_tokens_;
  std::int64_t completion_tokens_ = 0;
  std::int64_t pulled_tokens_ = 0;
  std::vector<Choice> choices_;
  std::size_t finished_ = 0;
  bool streaming_ = false;
  std::atomic<bool> failed_ = false;
};

}  // namespace

void respond_with_error(Exchange& exchange, int status, std::string_view code,
                        const std::string& message, std::string_view param) {
  exchange.respond(status, "application/json", error_body(status, code, message, param));
}

std::shared_ptr<Listener> make_reply(const Request& request, std::string id, const Served& served,
                                     std::shared_ptr<Exchange> exchange) {
  return std::make_shared<Reply>(request, std::move(id), served, std::move(exchange));
}

}  // namespace kvlane::server
