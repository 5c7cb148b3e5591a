#include "reference/server/service.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>

#include <openssl/crypto.h>

#include "core/error.h"
#include "core/log.h"
#include "core/random.h"
#include "core/text.h"
#include "io/json.h"
#include "reference/server/reply.h"

namespace kvlane::server {
namespace {

void respond_with(Exchange& exchange, const Json& json) {
  exchange.respond(200, "application/json",
                   json.dump(-1, ' ', false, Json::error_handler_t::replace));
}

void complete_key(std::string& key, const char* variable) {
  if (const char* given = std::getenv(variable); given != nullptr && key.empty()) key = given;
  // No header can end so, and a key that came from a file often does.
  key.erase(key.find_last_not_of(" \r\n") + 1);
}

bool is_authorized(std::string_view header, const std::string& key) {
  constexpr std::string_view kScheme = "bearer ";
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return key.empty() || (header.size() == kScheme.size() + key.size() &&
                         std::ranges::equal(header.substr(0, kScheme.size()), kScheme, {}, lower) &&
                         CRYPTO_memcmp(&header[kScheme.size()], key.data(), key.size()) == 0);
}

}  // namespace

Result<> complete_keys(Options& options) {
  complete_key(options.api_key, "KVLANE_API_KEY");
  complete_key(options.update_key, "KVLANE_UPDATE_KEY");
  if (!options.update_key.empty() && options.update_key == options.api_key)
    return invalid("update_key equals api_key, so every client would have it; give another");
  if (!options.update_root.empty() && options.update_key.empty()) {
    log(LogLevel::warning,
        "whoever may ask for a completion may also replace or copy the weights, even through a "
        "router; set update_key");
  }
  return {};
}

void Service::handle(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange) {
  enum class For : std::uint8_t { anyone, clients, trainers, both };
  struct Route {
    std::string_view path;
    std::string_view method;
    For whom;
    void (Service::*answer)(const HttpRequest&, Reply);
  };
  static constexpr auto kRoutes = std::to_array<Route>({
      {"/health", "GET", For::anyone, &Service::health},
      {"/metrics", "GET", For::anyone, &Service::metrics},
      {"/get_load", "GET", For::anyone, &Service::load},
      {"/v1/models", "GET", For::both, &Service::models},
      {"/v1/completions", "POST", For::clients, &Service::complete},
      {"/v1/chat/completions", "POST", For::clients, &Service::complete},
      {"/update_weights", "POST", For::trainers, &Service::update},
      {"/offer_weights", "POST", For::trainers, &Service::offer},
  });
  const auto* route = std::ranges::find(kRoutes, request.path, &Route::path);
  if (route == kRoutes.end())
    return respond_with_error(*exchange, 404, "not_found",
                              "there is no route " + quote(request.path));
  if (request.method != route->method)
    return respond_with_error(*exchange, 405, "method_not_allowed",
                              fmt::format("{} takes {}", route->path, route->method));
  const bool own_key =
      !options_.update_key.empty() &&
      (route->whom == For::trainers ||
       (route->whom == For::both && is_authorized(request.authorization, options_.update_key)));
  if (route->whom != For::anyone &&
      !is_authorized(request.authorization, own_key ? options_.update_key : options_.api_key)) {
    return respond_with_error(*exchange, 401, "invalid_api_key",
                              fmt::format("send this server's {} key, as Authorization: Bearer KEY",
                                          own_key ? "update" : "API"));
  }
  if (route->whom == For::trainers && !options_.takes_updates())
    return respond_with_error(
        *exchange, 403, "updates_off",
        "updates are off; start the server with --update-key or --update-root");
  (this->*route->answer)(request, exchange);
}

bool Service::refuses_work(Exchange& exchange) const {
  if (draining_) respond_with_error(exchange, 503, "shutting_down", "the server is shutting down");
  return draining_;
}

void Service::health(const HttpRequest& /*request*/, Reply exchange) {
  if (refuses_work(*exchange)) return;
  if (!scheduler_.usable())
    return respond_with_error(*exchange, 503, "weights_unusable", scheduler_.why_unusable());
  respond_with(
      *exchange,
      {{"status", "ok"}, {"role", served_.role}, {"weights_version", scheduler_.version()}});
}

void Service::metrics(const HttpRequest& /*request*/, Reply exchange) {
  exchange->respond(200, "text/plain; version=0.0.4; charset=utf-8",
                    metrics_.render() + hand_offs_.metrics());
}

void Service::load(const HttpRequest& /*request*/, Reply exchange) {
  respond_with(*exchange, {{"load", metrics_.requests_in_hand()}});
}

void Service::models(const HttpRequest& /*request*/, Reply exchange) {
  const Json model{{"id", served_.name},
                   {"object", "model"},
                   {"created", started_},
                   {"owned_by", "kvlane"},
                   {"max_model_len", served_.context}};
  respond_with(*exchange, {{"object", "list"}, {"data", Json::array({model})}});
}

void Service::complete(const HttpRequest& request, Reply exchange) {
  const auto release = [&] {
    for (const Tickets& tickets : tickets_in(request.body)) hand_offs_.release(tickets);
  };
  if (refuses_work(*exchange)) return release();
  const bool chat = request.path == "/v1/chat/completions";
  auto parsed = Request::parse(request.body, chat, served_);
  if (!parsed) {
    release();
    const auto& [kind, message] = parsed.error().error;
    const std::string& param = parsed.error().param;
    if (kind == ErrorKind::mismatch)
      return respond_with_error(*exchange, 404, "model_not_found", message, param);
    return respond_with_error(*exchange, 400,
                              kind == ErrorKind::unsupported ? "unsupported" : "invalid_request",
                              message, param);
  }
  // A router gives both legs one id, which then shows in both servers' logs.
  const std::string label = request.request_id.empty()
                                ? fmt::format("{:016x}", secure_random())
                                : printable(request.request_id.substr(0, 200));
  const auto reply = make_reply(*parsed, (chat ? "chatcmpl-" : "cmpl-") + label, served_, exchange);
  for (Task& task : parsed->tasks) {
    task.request_id = label;
    task.listener = reply;
  }
  scheduler_.submit(std::move(parsed->tasks));
}

void Service::update(const HttpRequest& request, Reply exchange) {
  if (refuses_work(*exchange)) return;
  auto update = WeightsUpdate::parse(request.body, options_.update_root);
  if (!update) {
    return respond_with_error(*exchange, update.error().kind == ErrorKind::denied ? 403 : 400,
                              "invalid_request", update.error().message);
  }
  scheduler_.update(
      std::move(*update), [exchange, &scheduler = scheduler_](const Result<>& outcome) {
        if (outcome) return respond_with(*exchange, {{"weights_version", scheduler.version()}});
        if (scheduler.interrupted())
          return respond_with_error(*exchange, 503, "shutting_down", "the server is shutting down");
        const std::string why = fmt::format("the update failed ({}): {}",
                                            name(outcome.error().kind), outcome.error().message);
        if (scheduler.usable()) return respond_with_error(*exchange, 400, "update_refused", why);
        respond_with_error(*exchange, 500, "weights_unusable", why);
      });
}

// The answer is a body for another server's /update_weights.
void Service::offer(const HttpRequest& /*request*/, Reply exchange) {
  if (refuses_work(*exchange)) return;
  scheduler_.offer_weights([exchange, &scheduler = scheduler_](const Result<Tickets>& tickets) {
    if (!tickets)
      return respond_with_error(*exchange, 503, "weights_unusable", tickets.error().message);
    respond_with(*exchange, {{"version", scheduler.version()}, {"tickets", *tickets}});
  });
}

}  // namespace kvlane::server
