#include "bench/harness/process_pair.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "core/error.h"

namespace kvlane::harness {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kPatienceSeconds = 600;

}  // namespace

Result<std::unique_ptr<ProcessPair>> ProcessPair::start(const Workload& workload,
                                                        const AgentOptions& options) {
  KVLANE_TRY(workload.check_fits());
  KVLANE_ASSIGN(auto sockets, Socket::pair());
  const pid_t child = fork();
  if (child < 0) return errno_error("can't start the prefill process");
  sockets[child == 0 ? 0 : 1] = Socket();
  // Decode reports its failures.
  if (child == 0) _exit(serve_prefill(sockets[1], options) ? 0 : 1);
  auto pair = join(std::move(sockets[0]), workload, options);
  if (pair) {
    (*pair)->child_ = child;
  } else {
    waitpid(child, nullptr, 0);
  }
  return pair;
}

Result<std::unique_ptr<ProcessPair>> ProcessPair::join(Socket socket, const Workload& workload,
                                                       const AgentOptions& options) {
  std::unique_ptr<ProcessPair> pair(new ProcessPair);
  KVLANE_ASSIGN(pair->prefill_, RemotePrefill::start(std::move(socket), workload));
  pair->decode_.emplace(workload, options);
  return pair;
}

ProcessPair::~ProcessPair() {
  decode_.reset();
  prefill_.reset();
  if (child_ > 0) waitpid(child_, nullptr, 0);
}

Result<double> ProcessPair::make_contact(const Route& route) {
  KVLANE_ASSIGN(Agent * agent, decode_->agent(route, {}));
  const auto blocks = decode_->workload().block_table(0);
  KVLANE_ASSIGN(const std::string ticket, prefill_->offer(route, /*seed=*/0, /*tokens=*/1));
  const Stopwatch stopwatch;
  KVLANE_ASSIGN(const Pull pull, agent->pull({&ticket, 1}, blocks, 1));
  KVLANE_TRY(pull.wait());
  const double seconds = stopwatch.seconds();
  KVLANE_TRY(prefill_->finish());
  return seconds;
}

Result<HandOff> ProcessPair::hand_off(const Variant& variant, std::uint64_t seed) {
  const Workload& workload = decode_->workload();
  std::vector<std::pair<Pool*, Agent*>> ranks;
  for (std::int64_t rank = 0; rank < variant.decode_ranks; ++rank) {
    const Form form{rank, variant.decode_ranks, variant.fp8};
    KVLANE_ASSIGN(Agent * agent, decode_->agent(variant.route, form));
    ranks.emplace_back(*decode_->pool(form), agent).first->poison();
  }
  const auto blocks = workload.block_table(~seed);
  KVLANE_ASSIGN(const std::string ticket,
                prefill_->offer(variant.route, seed, workload.tokens, variant.layer_seconds == 0));

  Clock::time_point start = Clock::now();
  std::vector<Pull> pulls;
  for (const auto& [pool, agent] : ranks) {
    KVLANE_ASSIGN(Pull pull, agent->pull({&ticket, 1}, blocks, workload.tokens,
                                         {.timeout_seconds = kPatienceSeconds}));
    pulls.push_back(std::move(pull));
  }
  if (variant.layer_seconds > 0) {
    KVLANE_ASSIGN(start, prefill_->pace(variant.layer_seconds));
  }
  for (const Pull& pull : pulls) {
    if (const auto pulled = pull.wait(); !pulled) {
      prefill_->cancel();  // Or the next hand-off would report this one's failure.
      return pulled.error();
    }
  }
  const std::chrono::duration<double> taken = Clock::now() - start;

  KVLANE_TRY(prefill_->finish());
  for (const auto& [pool, agent] : ranks)
    KVLANE_TRY(pool->verify(workload.block_table(seed), blocks));
  return HandOff{taken.count(), pulls.front().transport()};
}

Result<double> ProcessPair::stream() {
  KVLANE_ASSIGN(const Pool* pool, decode_->pool());
  double least = kPatienceSeconds;
  for (const bool spin : {false, true}) {
    const Stopwatch stopwatch;
    KVLANE_TRY(prefill_->stream(pool->bytes().first(decode_->workload().bytes()), spin));
    least = std::min(least, stopwatch.seconds());
  }
  return least;
}

Result<std::array<Usage, 2>> ProcessPair::usage() {
  KVLANE_ASSIGN(const Usage prefill, prefill_->finish());
  return std::array{prefill, decode_->usage()};
}

}  // namespace kvlane::harness
