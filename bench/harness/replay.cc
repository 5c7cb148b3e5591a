// `kvlane bench --trace`: a trace's requests between two processes, as they arrived.
//
// The replay's clock stands still while bytes are verified, and skips the time when nothing runs.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include <nlohmann/json.hpp>

#include "bench/harness/bench.h"
#include "bench/harness/process_pair.h"
#include "bench/harness/trace.h"
#include "core/error.h"
#include "core/numbers.h"
#include "core/text.h"
#include "io/file.h"

namespace kvlane::harness {
namespace {

struct Figures {
  std::string transport{};
  std::vector<double> seconds{};  // Of each pull.
  double busy_seconds = 0;
  double cpu_seconds = 0;
};

class Replay {
 public:
  Replay(ProcessPair& pair, Route route, std::span<const TraceRequest> requests)
      : pair_(pair),
        workload_(pair.decode().workload()),
        route_(std::move(route)),
        rest_(requests) {}

  Result<Figures> run() {
    KVLANE_ASSIGN(const HandOff first, pair_.hand_off({route_}, /*seed=*/0));
    figures_.transport = first.transport;
    agent_ = *pair_.decode().agent(route_, {});
    pool_ = *pair_.decode().pool();
    pool_->poison();
    // One block stands for the prefixes that decode has. Nothing may write to it.
    free_.resize(workload_.pool_blocks() - 1);
    std::iota(free_.begin(), free_.end(), 1);
    while (!rest_.empty()) KVLANE_TRY(run_until_idle());
    KVLANE_TRY(pool_->verify({}, {}));
    std::ranges::sort(figures_.seconds);
    return figures_;
  }

 private:
  struct Flight {
    TraceRequest request;
    std::uint64_t seed;
    std::vector<std::int64_t> blocks;
    Stopwatch age;
    Pull pull;
    bool ended = false;
  };

  // Returns false if it has to wait for blocks.
  Result<bool> start(const TraceRequest& request) {
    const std::int64_t skipped = request.cached_tokens / workload_.block_size;
    const std::int64_t needed = divide_up(request.tokens, workload_.block_size) - skipped;
    if (needed > std::ssize(free_)) return false;
    std::vector<std::int64_t> blocks(skipped);
    blocks.insert(blocks.end(), free_.end() - needed, free_.end());
    free_.resize(free_.size() - needed);
    KVLANE_ASSIGN(const std::string ticket,
                  pair_.prefill().offer(route_, rest_.size(), request.tokens));
    const Stopwatch age;
    KVLANE_ASSIGN(Pull pull, agent_->pull({&ticket, 1}, blocks, request.tokens,
                                          {.skip_tokens = request.cached_tokens}));
    flights_.push_back({request, rest_.size(), std::move(blocks), age, std::move(pull)});
    return true;
  }

  // Returns one that still runs, if any does.
  const Flight* note_ends() {
    const Flight* running = nullptr;
    for (Flight& flight : flights_) {
      if (flight.ended) continue;
      flight.ended = flight.pull.done();
      if (flight.ended) figures_.seconds.push_back(flight.age.seconds());
      if (!flight.ended && running == nullptr) running = &flight;
    }
    return running;
  }

  Result<> run_until_idle() {
    KVLANE_ASSIGN(const auto before, pair_.usage());
    const Stopwatch clock;
    for (const double origin = rest_.front().seconds;;) {
      bool started = false;
      if (!rest_.empty() && rest_.front().seconds - origin <= clock.seconds()) {
        KVLANE_ASSIGN(started, start(rest_.front()));
        if (started) rest_ = rest_.subspan(1);
      }
      const Flight* running = note_ends();
      if (started) continue;
      if (running == nullptr) break;
      std::ignore = running->pull.wait(200e-6);
    }
    figures_.busy_seconds += clock.seconds();
    for (const Flight& flight : flights_) KVLANE_TRY(flight.pull.wait());
    KVLANE_ASSIGN(const auto after, pair_.usage());
    for (const int side : {0, 1})
      figures_.cpu_seconds += after[side].cpu_seconds - before[side].cpu_seconds;
    return verify();
  }

  Result<> verify() {
    for (const Flight& flight : std::exchange(flights_, {})) {
      const auto source = workload_.block_table(flight.seed);
      const std::int64_t skipped = flight.request.cached_tokens / workload_.block_size;
      for (std::int64_t i = skipped; i < std::ssize(flight.blocks); ++i) {
        const std::int64_t tokens = flight.request.tokens - i * workload_.block_size;
        KVLANE_TRY(pool_->verify_block(source[i], flight.blocks[i], tokens));
        pool_->poison_block(flight.blocks[i]);
        free_.push_back(flight.blocks[i]);
      }
    }
    std::ranges::shuffle(free_, random_);
    return {};
  }

  ProcessPair& pair_;
  const Workload& workload_;
  Route route_;
  std::span<const TraceRequest> rest_;
  Agent* agent_ = nullptr;
  Pool* pool_ = nullptr;
  std::vector<std::int64_t> free_;
  std::vector<Flight> flights_;
  std::mt19937_64 random_{1};  // NOLINT(bugprone-random-generator-seed): so that runs compare
  Figures figures_;
};

// Shortens all alike, until the longest fits the workload. Returns the factor.
double scale_to_fit(std::vector<TraceRequest>& requests, const Workload& workload) {
  const std::int64_t longest = std::ranges::max(requests, {}, &TraceRequest::tokens).tokens;
  const double factor =
      std::min(1.0, static_cast<double>(workload.tokens) / static_cast<double>(longest));
  const auto scaled = [&](std::int64_t tokens) {
    return std::llround(static_cast<double>(tokens) * factor);
  };
  for (auto& [seconds, tokens, cached] : requests) {
    tokens = std::max<std::int64_t>(1, scaled(tokens));
    // In whole blocks, as an engine's prefix cache has them.
    cached = scaled(cached) / workload.block_size * workload.block_size;
  }
  return factor;
}

}  // namespace

Result<> replay(const BenchOptions& options) {
  KVLANE_ASSIGN(const Workload workload, workload_of(options));
  KVLANE_ASSIGN(const File file, File::open(options.trace));
  KVLANE_ASSIGN(std::string bytes, file.read_text(0, file.size()));
  KVLANE_ASSIGN(auto requests, parse_trace(std::move(bytes), options.trace));
  if (options.requests != 0)
    requests.resize(std::min<std::size_t>(requests.size(), options.requests));
  const double factor = scale_to_fit(requests, workload);
  double tokens = 0;
  double skipped = 0;
  for (const TraceRequest& request : requests) {
    tokens += static_cast<double>(request.tokens);
    skipped += static_cast<double>(request.cached_tokens);
  }
  const double gb = (tokens - skipped) * static_cast<double>(workload.geometry.token_bytes()) / 1e9;

  nlohmann::ordered_json json{{"model", workload.geometry.name},
                              {"requests", requests.size()},
                              {"scale", factor},
                              {"skipped", skipped / tokens},
                              {"gb", gb}};
  std::string table = fmt::format(
      "{}: {} requests at {:.3g} of their lengths; {:.0f}% of the tokens are skipped, "
      "and {:.2f} GB move\n\n",
      workload.geometry.name, requests.size(), factor, 100 * skipped / tokens, gb);
  table +=
      fmt::format("{:<26}{:>9}{:>9}{:>9}{:>12}\n", "path", "p50 ms", "p99 ms", "GB/s", "CPU s/GB");
  KVLANE_ASSIGN(const auto pair, ProcessPair::start(workload, options.agent));
  for (const Route& route : local_routes()) {
    KVLANE_ASSIGN(const Figures figures, Replay(*pair, route, requests).run());
    const auto ms = [&](std::size_t percent) {
      return 1e3 * figures.seconds[divide_up(std::ssize(requests) * percent, 100) - 1];
    };
    json["results"].push_back({{"path", figures.transport},
                               {"p50_ms", ms(50)},
                               {"p99_ms", ms(99)},
                               {"gb_per_s", gb / figures.busy_seconds},
                               {"cpu_seconds_per_gb", figures.cpu_seconds / gb}});
    table += fmt::format("{:<26}{:>9.2f}{:>9.2f}{:>9.2f}{:>12.2f}\n", figures.transport, ms(50),
                         ms(99), gb / figures.busy_seconds, figures.cpu_seconds / gb);
  }
  fmt::print("{}\n", options.json ? json.dump(2) : table + "\nEvery byte verified.");
  return {};
}

}  // namespace kvlane::harness
