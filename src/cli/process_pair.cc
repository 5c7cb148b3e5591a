#include "cli/process_pair.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <ctime>

#include "cli/sockets.h"
#include "core/error.h"

namespace kvlane::cli {
namespace {

constexpr double kPatienceSeconds = 600;

// The two processes are one program, so they exchange plain structs.
struct Command {
  enum class Verb : std::uint8_t { offer, finish_offer, stream, report } verb{};
  bool flag = false;  // offer: over shared memory. stream: spin.
  std::uint64_t seed = 0;
};

struct Reply {
  std::optional<ErrorKind> failure{};
  std::array<char, 1024> text{};  // A ticket, or the failure's message.
  Usage usage{};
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
  const auto obey = [&](const Command& command) -> Result<std::string> {
    if (command.verb == Command::Verb::offer) {
      KVLANE_ASSIGN(Agent * agent, side.agent(command.flag));
      KVLANE_ASSIGN(offer, agent->offer(fmt::format("request-{}", command.seed),
                                        workload.block_table(command.seed), workload.tokens));
      return offer->ticket();
    }
    if (command.verb == Command::Verb::finish_offer && offer) KVLANE_TRY(offer->wait());
    return "";
  };

  for (Command command; receive_all(socket, std::as_writable_bytes(std::span(&command, 1)));) {
    const auto result = obey(command);
    Reply reply{.usage = side.usage()};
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
  pair->decode_ = std::move(side);
  pair->socket_ = std::move(sockets[0]);
  pair->child_ = child;
  return pair;
}

ProcessPair::~ProcessPair() {
  decode_.reset();
  socket_ = Descriptor();
  waitpid(child_, nullptr, 0);
}

Result<HandOff> ProcessPair::hand_off(bool shared_memory, std::uint64_t seed) {
  KVLANE_ASSIGN(Agent * agent, decode_->agent(shared_memory));
  const auto blocks = workload_.block_table(~seed);
  decode_pool().poison();
  KVLANE_ASSIGN(const Reply offer, ask(socket_, {Command::Verb::offer, shared_memory, seed}));
  const std::array tickets{std::string(offer.text.data())};

  const Stopwatch stopwatch;
  KVLANE_ASSIGN(const Pull pull, agent->pull(tickets, blocks, workload_.tokens,
                                             {.timeout_seconds = kPatienceSeconds}));
  KVLANE_TRY(pull.wait());
  const double seconds = stopwatch.seconds();

  KVLANE_TRY(ask(socket_, {Command::Verb::finish_offer}));
  KVLANE_TRY(decode_pool().verify(workload_.block_table(seed), blocks));
  return HandOff{seconds, pull.transport()};
}

Result<double> ProcessPair::stream(bool spin) {
  const Stopwatch stopwatch;
  KVLANE_TRY(ask(socket_, {Command::Verb::stream, spin}));
  KVLANE_TRY(receive_all(socket_, decode_pool().bytes().first(workload_.bytes()), spin));
  return stopwatch.seconds();
}

Result<std::array<Usage, 2>> ProcessPair::usage() {
  KVLANE_ASSIGN(const Reply reply, ask(socket_, {Command::Verb::report}));
  return std::array{reply.usage, decode_->usage()};
}

}  // namespace kvlane::cli
