#include "reference/server/serve.h"

#include <unistd.h>

#include <csignal>

#include "core/error.h"
#include "core/log.h"
#include "core/numbers.h"
#include "core/text.h"
#include "core/thread.h"
#include "core/thread_pool.h"
#include "reference/model/model_files.h"
#include "reference/server/reply.h"
#include "reference/server/service.h"

namespace kvlane::server {
namespace {

Result<> complete(Options& options) {
  if (options.model.empty())
    return invalid("give the model's folder, with --model or in the config");
  KVLANE_TRY(check_label("weights_version", options.weights_version));
  KVLANE_TRY(complete_keys(options));
  if (options.await_weights && !options.takes_updates())
    return invalid("await_weights needs update_key or update_root, or no weights could come");
  if (options.await_weights && !options.weights_version.empty())
    return invalid("with await_weights, the first update gives the weights_version; leave it out");
  if (options.update_root.empty()) return {};
  std::error_code error;
  const auto root = std::filesystem::canonical(options.update_root, error);
  if (error || !is_directory(root, error))
    return invalid("update_root {} is not a folder", quote(options.update_root));
  options.update_root = root;
  return {};
}

Result<model::Decoder> load_decoder(const Options& options) {
  model::DecoderOptions wanted{
      .tp_size = options.tp,
      .quantization = options.quantization,
      .execution = options.execution,
      .blocks = divide_up(options.cache_tokens, options.block_size),
      .block_size = options.block_size,
      .threads = options.threads == 0 ? default_threads() : static_cast<int>(options.threads),
      .empty = options.await_weights};
  if (options.kv_cache_dtype != "auto") {
    KVLANE_ASSIGN(wanted.cache_dtype,
                  within("kv_cache_dtype", parse_dtype(options.kv_cache_dtype)));
  }
  return model::Decoder::load(options.model, wanted);
}

Served describe(const model::Architecture& model, const Options& options) {
  Served served{
      .name = options.served_model_name.empty() ? options.model : options.served_model_name,
      .any_name = options.served_model_name.empty(),
      .role = options.role,
      .vocabulary = model.vocabulary,
      .context = std::min(model.context, options.cache_tokens),
      .end_tokens = model.end_tokens,
      .tokenizer = model::Tokenizer::load(model::folder_of(options.model)),
      .chat = model::ChatTemplate::load(model::folder_of(options.model))};
  if (!served.tokenizer) {
    log(LogLevel::warning, "{}; only prompts of token ids will work",
        served.tokenizer.error().message);
    return served;
  }
  // A config that came from the base model doesn't know what ends a turn.
  const auto end_of_turn = served.tokenizer->encode("<|im_end|>", /*framed=*/false);
  if (served.chat && end_of_turn && end_of_turn->size() == 1 &&
      end_of_turn->front() < model.vocabulary)
    served.end_tokens.push_back(end_of_turn->front());
  return served;
}

}  // namespace

Result<> serve(Options options) {
  std::signal(SIGPIPE, SIG_IGN);    // A log's reader may go away.
  leave_failed_pulls_to_program();  // Once for all ranks, and with what becomes of the request.
  KVLANE_TRY(complete(options));
  KVLANE_ASSIGN(const auto http,
                HttpServer::bind({options.host, static_cast<std::uint16_t>(options.port),
                                  static_cast<std::uint64_t>(options.max_body_bytes),
                                  std::chrono::duration<double>(options.idle_seconds)}));
  if (!http->on_loopback() && options.api_key.empty())
    log(LogLevel::warning, "HTTP is open beyond loopback, and there is no API key");
  KVLANE_ASSIGN(model::Decoder decoder, load_decoder(options));
  const Served served = describe(decoder.architecture(), options);
  KVLANE_ASSIGN(HandOffs hand_offs, HandOffs::start(decoder, options));
  Metrics metrics(decoder.cache(0).shape());
  Scheduler scheduler(decoder, hand_offs, metrics, options);
  KVLANE_TRY(scheduler.start());
  Service service(options, served, scheduler, hand_offs, metrics);

  const auto drain = [&](bool at_once) { scheduler.drain(at_once, [&http] { http->stop(); }); };
  HttpServer::Events events;
  events.on_request = [&](const HttpRequest& request, const auto& exchange) {
    service.handle(request, exchange);
  };
  events.on_malformed = [](int status, const std::string& message, Exchange& exchange) {
    respond_with_error(exchange, status, "unreadable_request", message);
  };
  // A second signal doesn't wait.
  events.on_signal = [&] {
    drain(service.drain());
    http->set_alarm(std::chrono::duration<double>(options.drain_seconds), [&] { drain(true); });
  };
  return http->run(std::move(events), [&] {
    const auto line = fmt::format("kvlane serves {} as {} on {}\n", printable(served.name),
                                  options.role, http->url());
    // Standard output may be a pipe that is full.
    if (auto thread = start_thread("kvlane-ready", [line] { write_all(STDOUT_FILENO, line); }))
      thread->detach();
  });
}

}  // namespace kvlane::server
