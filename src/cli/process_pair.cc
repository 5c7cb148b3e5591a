#include "cli/process_pair.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <ctime>
#include <thread>
#include <vector>

#include "cli/sockets.h"
#include "core/error.h"

namespace kvlane::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kPatienceSeconds = 600;

// The two processes are one program, so they exchange plain structs.
struct Command {
  enum class Verb : std::uint8_t { offer, pace, finish_offer, stream, report } verb{};
  bool flag = false;  // offer: over shared memory. stream: spin.
  std::uint64_t seed = 0;
  double layer_seconds = 0;
};

struct Reply {
  std::optional<ErrorKind> failure{};
  std::array<char, 1024> text{};  // A ticket, or the failure's message.
  Usage usage{};
  Clock::time_point last_mark{};  // Both processes read the same clock.
};

Result<Reply> ask(const Descriptor& socket, const Command& command) {
  KVLANE_TRY(send_all(socket, std::as_bytes(std::span(&command, 1))));
  Reply reply;
  KVLANE_TRY(receive_all(socket, std::as_writable_bytes(std::span(&reply, 1))));
  if (reply.failure) return fail(*reply.failure, "prefill: {}", reply.text.data());
  return reply;
}

// The prefill process, until decode closes the socket.
void serve(const Workload& workload, Side& side, const Descriptor& socket) {
  side.pool().fill();
  std::optional<Offer> offer;
  Clock::time_point last_mark;
  const auto obey = [&](const Command& command) -> Result<std::string> {
    if (command.verb == Command::Verb::offer) {
      KVLANE_ASSIGN(Agent * agent, side.agent(command.flag));
      KVLANE_ASSIGN(offer, agent->offer(fmt::format("request-{}", command.seed),
                                        workload.block_table(command.seed), workload.tokens,
                                        {.ready = command.layer_seconds == 0}));
      return offer->ticket();
    }
    if (command.verb == Command::Verb::pace && offer) {
      for (std::int64_t layer = 0; layer < workload.geometry.layers; ++layer) {
        std::this_thread::sleep_for(std::chrono::duration<double>(command.layer_seconds));
        last_mark = Clock::now();
        KVLANE_TRY(offer->mark_ready({.layer = layer}));
      }
    }
    if (command.verb == Command::Verb::finish_offer && offer) KVLANE_TRY(offer->wait());
    return "";
  };

  for (Command command; receive_all(socket, std::as_writable_bytes(std::span(&command, 1)));) {
    const auto result = obey(command);
    Reply reply{.usage = side.usage(), .last_mark = last_mark};
    if (!result) reply.failure = result.error().kind;
    (result ? *result : result.error().message).copy(reply.text.data(), reply.text.size() - 1);
    if (!send_all(socket, std::as_bytes(std::span(&reply, 1)))) return;
    if (command.verb == Command::Verb::stream &&
        !send_all(socket, side.pool().bytes().first(workload.bytes()), command.flag)) {
      return;
    }
  }
}

}  // namespace

Result<Agent*> Side::agent(bool shared_memory) {
  if (!agents_.contains(shared_memory)) {
    KVLANE_ASSIGN(const Cache cache, pool_.cache());
    KVLANE_ASSIGN(Agent agent, Agent::create(cache, {.shared_memory = shared_memory}));
    agents_.emplace(shared_memory, std::move(agent));
  }
  return &agents_.at(shared_memory);
}

Usage Side::usage() const {
  Usage usage{.cpu_seconds = static_cast<double>(std::clock()) / CLOCKS_PER_SEC};
  for (const auto& [shared_memory, agent] : agents_) {
    usage.staging_bytes = std::max(usage.staging_bytes, agent.stats().staging_bytes);
  }
  return usage;
}

Result<std::unique_ptr<ProcessPair>> ProcessPair::start(const Workload& workload) {
  // Untouched so far, so each process gets pages of its own.
  KVLANE_ASSIGN(Pool pool, Pool::allocate(workload));
  KVLANE_ASSIGN(auto sockets, connect_tcp_pair());
  auto side = std::make_unique<Side>(std::move(pool));

  const pid_t child = fork();
  if (child < 0) return errno_error("can't start the prefill process");
  if (child == 0) {
    sockets[0] = Descriptor();
    serve(workload, *side, sockets[1]);
    side.reset();
    _exit(0);
  }
  std::unique_ptr<ProcessPair> pair(new ProcessPair(workload));
  pair->decode_.emplace(Form{}, std::move(*side));
  pair->socket_ = std::move(sockets[0]);
  pair->child_ = child;
  return pair;
}

ProcessPair::~ProcessPair() {
  decode_.clear();
  socket_ = Descriptor();
  waitpid(child_, nullptr, 0);
}

Result<Side*> ProcessPair::decode_side(const Form& form) {
  if (!decode_.contains(form)) {
    KVLANE_ASSIGN(Pool pool, Pool::allocate(workload_, form));
    decode_.emplace(form, Side(std::move(pool)));
  }
  return &decode_.at(form);
}

Result<HandOff> ProcessPair::hand_off(const Variant& variant, std::uint64_t seed) {
  std::vector<std::pair<Pool*, Agent*>> ranks;
  for (std::int64_t rank = 0; rank < variant.decode_ranks; ++rank) {
    KVLANE_ASSIGN(Side * side, decode_side({rank, variant.decode_ranks, variant.fp8}));
    KVLANE_ASSIGN(Agent * agent, side->agent(variant.shared_memory));
    side->pool().poison();
    ranks.emplace_back(&side->pool(), agent);
  }
  const auto blocks = workload_.block_table(~seed);
  KVLANE_ASSIGN(const Reply offer, ask(socket_, {Command::Verb::offer, variant.shared_memory, seed,
                                                 variant.layer_seconds}));
  const std::array tickets{std::string(offer.text.data())};

  Clock::time_point start = Clock::now();
  std::vector<Pull> pulls;
  for (const auto& [pool, agent] : ranks) {
    KVLANE_ASSIGN(Pull pull, agent->pull(tickets, blocks, workload_.tokens,
                                         {.timeout_seconds = kPatienceSeconds}));
    pulls.push_back(std::move(pull));
  }
  if (variant.layer_seconds > 0) {
    KVLANE_ASSIGN(const Reply paced, ask(socket_, {.verb = Command::Verb::pace,
                                                   .layer_seconds = variant.layer_seconds}));
    start = paced.last_mark;
  }
  for (const Pull& pull : pulls) KVLANE_TRY(pull.wait());
  const std::chrono::duration<double> taken = Clock::now() - start;

  KVLANE_TRY(ask(socket_, {Command::Verb::finish_offer}));
  for (const auto& [pool, agent] : ranks)
    KVLANE_TRY(pool->verify(workload_.block_table(seed), blocks));
  return HandOff{taken.count(), pulls.front().transport()};
}

Result<double> ProcessPair::stream(bool spin) {
  const Stopwatch stopwatch;
  KVLANE_TRY(ask(socket_, {Command::Verb::stream, spin}));
  KVLANE_TRY(receive_all(socket_, decode_pool().bytes().first(workload_.bytes()), spin));
  return stopwatch.seconds();
}

Result<std::array<Usage, 2>> ProcessPair::usage() {
  KVLANE_ASSIGN(const Reply reply, ask(socket_, {Command::Verb::report}));
  return std::array{reply.usage, decode_.at({}).usage()};
}

}  // namespace kvlane::cli
