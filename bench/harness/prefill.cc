// Commands and replies are JSON objects, since the two ends may be on two hosts.
#include "bench/harness/prefill.h"

#include <thread>
#include <vector>

#include "core/error.h"
#include "core/text.h"
#include "io/json.h"

namespace kvlane::harness {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::int64_t kMost = std::numeric_limits<std::int64_t>::max();

Result<> send(const Socket& socket, const Json& message) {
  return socket.send_text(message.dump(-1, ' ', false, Json::error_handler_t::replace));
}

Result<Json> receive(const Socket& socket) {
  KVLANE_ASSIGN(const std::string text, socket.receive_text());
  return parse_object(text);
}

Result<Json> ask(const Socket& socket, const Json& command) {
  KVLANE_TRY(send(socket, command));
  KVLANE_ASSIGN(Json reply, receive(socket));
  KVLANE_ASSIGN(const std::string kind, get_text(reply, "error", ""));
  if (kind.empty()) return reply;
  return fail(parse_error_kind(kind).value_or(ErrorKind::io), "prefill: {}",
              printable(get_text(reply, "message").value_or("")));
}

Result<Workload> read_workload(const Json& command) {
  Workload workload;
  KVLANE_ASSIGN(const std::string geometry, get_text(command, "geometry"));
  KVLANE_ASSIGN(workload.geometry, Geometry::parse(geometry, "decode's model"));
  KVLANE_ASSIGN(workload.block_size, get_integer(command, "block_size", 1, 1 << 20));
  KVLANE_ASSIGN(workload.tokens, get_integer(command, "tokens", 1, 1 << 30));
  return workload;
}

class Prefill {
 public:
  explicit Prefill(const AgentOptions& options) : options_(options) {}

  // `stream` gets the bytes that are to follow the reply.
  Result<Json> obey(const Json& command, std::span<const std::byte>& stream) {
    KVLANE_ASSIGN(const std::string verb, get_text(command, "do"));
    if (verb == "start" && !side_) {
      KVLANE_ASSIGN(Workload workload, read_workload(command));
      side_.emplace(std::move(workload), options_);
    } else if (side_ && verb == "offer") {
      return offer(command);
    } else if (!offers_.empty() && verb == "pace") {
      return pace(command);
    } else if (verb == "cancel") {
      for (const Offer& offer : std::exchange(offers_, {})) offer.cancel();
    } else if (side_ && verb == "finish") {
      for (const Offer& offer : std::exchange(offers_, {})) KVLANE_TRY(offer.wait());
      const Usage usage = side_->usage();
      return Json{{"staging_bytes", usage.staging_bytes}, {"cpu_seconds", usage.cpu_seconds}};
    } else if (side_ && verb == "stream") {
      KVLANE_ASSIGN(const Pool* pool, side_->pool());
      stream = pool->bytes().first(side_->workload().bytes());
    } else {
      return invalid("can't {} now; run the same version on both hosts", quote(verb));
    }
    return Json::object();
  }

 private:
  Result<Json> offer(const Json& command) {
    Route route;
    KVLANE_ASSIGN(route.transport, get_text(command, "transport", ""));
    KVLANE_ASSIGN(route.shared_memory, get_flag(command, "shared_memory", true));
    KVLANE_ASSIGN(route.mapped, get_flag(command, "mapped", false));
    KVLANE_ASSIGN(route.card, get_text(command, "card", ""));
    KVLANE_ASSIGN(const bool ready, get_flag(command, "ready", true));
    KVLANE_ASSIGN(const std::int64_t seed, get_integer(command, "seed", -kMost, kMost));
    KVLANE_ASSIGN(const std::int64_t tokens, get_integer(command, "tokens", 1, kMost));
    KVLANE_ASSIGN(Agent * agent, side_->agent(route, {.mappable = route.mapped}));
    KVLANE_ASSIGN(Offer offer,
                  agent->offer(fmt::format("request-{}", seed), side_->workload().block_table(seed),
                               tokens, {.ready = ready}));
    return Json{{"ticket", offers_.emplace_back(std::move(offer)).ticket()}};
  }

  Result<Json> pace(const Json& command) {
    KVLANE_ASSIGN(const double seconds, get_positive(command, "seconds"));
    Clock::time_point last_mark;
    for (std::int64_t layer = 0; layer < side_->workload().geometry.layers; ++layer) {
      std::this_thread::sleep_for(std::chrono::duration<double>(std::min(seconds, 60.0)));
      last_mark = Clock::now();
      KVLANE_TRY(offers_.back().mark_ready({.layer = layer}));
    }
    return Json{{"last_mark", last_mark.time_since_epoch().count()}};
  }

  const AgentOptions& options_;
  std::optional<Side> side_;
  std::vector<Offer> offers_;
};

}  // namespace

Result<> serve_prefill(const Socket& socket, const AgentOptions& options) {
  Prefill prefill(options);
  Result<> first_failure;
  auto command = receive(socket);
  for (; command; command = receive(socket)) {
    std::span<const std::byte> stream;
    auto reply = prefill.obey(*command, stream);
    if (!reply) {
      if (first_failure) first_failure = reply.error();
      reply = Json{{"error", name(reply.error().kind)}, {"message", reply.error().message}};
    }
    KVLANE_TRY(send(socket, *reply));
    KVLANE_TRY(socket.send(stream, get_flag(*command, "spin", false).value_or(false)));
  }
  return command.error().kind == ErrorKind::peer_lost ? first_failure : command.error();
}

Result<RemotePrefill> RemotePrefill::start(Socket socket, const Workload& workload) {
  const Geometry& g = workload.geometry;
  const std::string geometry =
      fmt::format("layers = {}\nplanes = {}\nkv_heads = {}\nhead_size = {}\ndtype = '{}'", g.layers,
                  g.planes, g.kv_heads, g.head_size, name(g.dtype));
  KVLANE_TRY(ask(socket, {{"do", "start"},
                          {"geometry", geometry},
                          {"block_size", workload.block_size},
                          {"tokens", workload.tokens}}));
  return RemotePrefill(std::move(socket));
}

Result<std::string> RemotePrefill::offer(const Route& route, std::uint64_t seed,
                                         std::int64_t tokens, bool ready) {
  KVLANE_ASSIGN(const Json reply, ask(socket_, {{"do", "offer"},
                                                {"transport", route.transport},
                                                {"shared_memory", route.shared_memory},
                                                {"mapped", route.mapped},
                                                {"card", route.card},
                                                {"ready", ready},
                                                {"seed", static_cast<std::int64_t>(seed)},
                                                {"tokens", tokens}}));
  return get_text(reply, "ticket");
}

Result<Clock::time_point> RemotePrefill::pace(double layer_seconds) {
  KVLANE_ASSIGN(const Json reply, ask(socket_, {{"do", "pace"}, {"seconds", layer_seconds}}));
  KVLANE_ASSIGN(const std::int64_t ticks, get_integer(reply, "last_mark", 0, kMost));
  return Clock::time_point(Clock::duration(ticks));
}

void RemotePrefill::cancel() { std::ignore = ask(socket_, {{"do", "cancel"}}); }

Result<Usage> RemotePrefill::finish() {
  KVLANE_ASSIGN(const Json reply, ask(socket_, {{"do", "finish"}}));
  Usage usage;
  KVLANE_ASSIGN(usage.staging_bytes, get_integer(reply, "staging_bytes", 0, kMost));
  KVLANE_ASSIGN(usage.cpu_seconds, get_positive(reply, "cpu_seconds"));
  return usage;
}

Result<> RemotePrefill::stream(std::span<std::byte> into, bool spin) {
  KVLANE_TRY(ask(socket_, {{"do", "stream"}, {"spin", spin}}));
  return socket_.receive(into, spin);
}

}  // namespace kvlane::harness
