// An input's first byte says what the rest is: 't' a tokenizer.json, 'j' a chat template, 'c' a
// chat request's body, 'u' an update's, and any other a completion request's.
#include <array>

#include "core/error.h"
#include "io/json.h"
#include "reference/server/reply.h"
#include "reference/server/update.h"
#include "tests/fuzz/folder.h"
#include "tests/fuzz/targets.h"

namespace kvlane::fuzz {
namespace {

constexpr std::string_view kTokenizer =
    R"({"model":{"type":"BPE","vocab":{"a":0,"b":1,"ab":2,"Ġ":3,"Ġab":4,"1":5,"?":6,"Ã":7},"unk_token":"?",)"
    R"("merges":["a b",["Ġ","ab"]],"fuse_unk":true},"normalizer":{"type":"NFKC"},)"
    R"("pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"Digits"},{"type":"Split",)"
    R"("behavior":"Isolated","pattern":{"Regex":" ?\\p{L}+|\\s"}},{"type":"ByteLevel"}]},)"
    R"("added_tokens":[{"id":8,"content":"<|im_end|>","special":true,"lstrip":true,"rstrip":true}],)"
    R"("post_processor":{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"s"}},)"
    R"({"Sequence":{}}],"special_tokens":{"s":{"ids":[8]}}}})";
constexpr std::string_view kTemplate = R"({# A comment. -#}
{% set state = namespace(last=-1, seen=false) %}
{%- for turn in messages[::-1] %}{% set state.last = (messages|length - loop.index) % 7 %}{% endfor %}
{% for turn in messages[0:] -%}
  {% if turn.role == 'tool' or turn['content'] is not string %}{{ raise_exception('no ' ~ loop.index0) }}
  {% elif not state.seen and turn.role in ['user', "system"] and range(1, 9, 2)[-1] >= 7 %}
{{- '<|im_start|>' + turn.role + '\n' + turn.content.split('x')[0].strip(' ')|trim }}<|im_end|>
  {% else %}{{ bos_token if turn.content.startswith('a') else none|default(1) }}{% endif %}
{% endfor %})";

class Discard final : public server::Exchange {
 public:
  [[nodiscard]] bool gone() const override { return false; }
  void respond(int /*status*/, std::string_view /*type*/, std::string /*body*/) override { ++ends; }
  void send_event(std::string /*data*/, bool last) override { ends += last ? 1 : 0; }
  int ends = 0;
};

const Folder& folder() {
  static const Folder made;
  return made;
}

Result<model::Tokenizer> load_tokenizer(std::string_view text) {
  return model::Tokenizer::load(folder().write("tokenizer.json", text).parent_path());
}

Result<model::ChatTemplate> load_template(std::string_view text) {
  return model::ChatTemplate::load(folder().write("chat_template.jinja", text).parent_path());
}

bool run_request(std::string_view body, bool chat) {
  static const server::Served served{.vocabulary = 9,
                                     .context = 64,
                                     .end_tokens = {8},
                                     .tokenizer = load_tokenizer(kTokenizer),
                                     .chat = load_template(kTemplate)};
  const auto request = server::Request::parse(body, chat, served);
  if (!request) return false;
  const auto exchange = std::make_shared<Discard>();
  const auto reply = server::make_reply(*request, "id", served, exchange);
  const std::array<float, 9> logits{1, 2, 3, -4, 5, 5, 0, 4.5F, 2};
  for (const server::Task& task : request->tasks) {
    KVLANE_ASSERT(std::ssize(task.prompt) + task.max_tokens <= served.context);
    reply->on_start("v");
    reply->on_prompt(task.index, task.prompt,
                     std::vector<server::Scored>(task.scores_prompt ? task.prompt.size() - 1 : 0));
    server::Sampler sampler(task.sampling);
    for (std::int64_t i = 0; i < std::min<std::int64_t>(4, task.max_tokens); ++i) {
      const std::int64_t token = sampler.sample(logits, task.stop_tokens);
      if (reply->on_token(task.index, server::score(logits, token, task.top_logprobs), false))
        break;
    }
    reply->on_finish(task.index, {});
  }
  KVLANE_ASSERT(exchange->ends == 1);
  return true;
}

bool run_update(std::string_view body) {
  static const auto root = canonical(folder().write("config.json", "{}").parent_path());
  const auto update = server::WeightsUpdate::parse(body, root);
  if (!update) return false;
  KVLANE_ASSERT(!update->version.empty() && !update->origin().empty());
  KVLANE_ASSERT(update->tickets.empty() != update->folder.empty());
  KVLANE_ASSERT(update->folder.empty() || update->folder.native().starts_with(root.native()));
  KVLANE_ASSERT(update->pull.timeout_seconds > 0);
  return true;
}

bool run_serving(std::string_view input) {
  const char kind = input.empty() ? '\0' : input[0];
  input.remove_prefix(input.empty() ? 0 : 1);
  if (kind == 't') {
    const auto tokenizer = load_tokenizer(input);
    return tokenizer && tokenizer->encode("ab ab 11 \u3000<|im_end|>\n e\u0301\U0001F600 b", true);
  }
  if (kind == 'u') return run_update(input);
  if (kind != 'j') return run_request(input, kind == 'c');
  const auto chat = load_template(input);
  return chat &&
         chat->render(std::vector<model::ChatMessage>{{"system", " é x"}, {"assistant", "a"}},
                      Json::object());
}

std::vector<std::string> serving_seeds() {
  std::vector<std::string> seeds{
      fmt::format("t{}", kTokenizer), fmt::format("j{}", kTemplate),
      R"(c{"messages":[{"role":"user","content":[{"type":"text","text":"ab"}]}],"logprobs":true,)"
      R"("top_logprobs":2,"stream":true,"stream_options":{"include_usage":true},"top_k":3,"seed":-1})",
      R"(p{"prompt":["ab é",[1,7]],"n":2,"echo":true,"logprobs":1,"stop":["1a"],"top_p":0.5,"seed":1,)"
      R"("stop_token_ids":[4],"temperature":0.7,"max_tokens":3,"return_token_ids":true,)"
      R"("kv_transfer_params":{"do_remote_prefill":true,"do_remote_decode":true,"kvlane_tickets":[["t"]]}})"};
  seeds.emplace_back(
      R"(u{"version":"1","tickets":["a","b"],"timeout_seconds":2.5,"partial":true})");
  seeds.emplace_back(R"(u{"version":"1","folder":"."})");
  return seeds;
}

}  // namespace

Target serving() { return {"serving", run_serving, serving_seeds}; }

}  // namespace kvlane::fuzz
