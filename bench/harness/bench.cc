// Times each path turn about with a plain copy of as many bytes.
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "bench/harness/bench.h"
#include "bench/harness/bench_report.h"
#include "bench/harness/process_pair.h"
#include "core/error.h"
#include "core/thread_pool.h"

namespace kvlane::harness {
namespace {

std::string count_threads(int threads) {
  return fmt::format("{} thread{}", threads, threads == 1 ? "" : "s");
}

// One memcpy call for each thread, from the first half of the pool to the second.
double time_memcpy(const Pool& pool, std::int64_t bytes, int threads) {
  const std::byte* src = pool.bytes().data();
  std::byte* dst = pool.bytes().data() + pool.bytes().size() / 2;
  const Stopwatch stopwatch;
  parallel_for(threads, threads, [&](std::int64_t part) {
    const std::int64_t begin = bytes * part / threads;
    std::memcpy(dst + begin, src + begin, bytes * (part + 1) / threads - begin);
  });
  return stopwatch.seconds();
}

// As many bytes as the hand-off, in whole blocks of an FP8 cache.
Result<Comparison> compare_insert(Workload workload, int rounds, int threads) {
  workload.tokens *= element_bytes(workload.geometry.dtype);
  workload.tokens = workload.blocks() * workload.block_size;
  workload.geometry.dtype = DType::float8_e4m3fn;
  KVLANE_ASSIGN(Pool src, Pool::allocate(workload));
  KVLANE_ASSIGN(Pool dst, Pool::allocate(workload));
  src.fill();
  const BlockArrays src_arrays = src.arrays();
  const BlockArrays dst_arrays = dst.arrays();

  Comparison row{.name = "insert",
                 .path = "FP8, " + count_threads(threads),
                 .ceiling = "memcpy, " + count_threads(threads),
                 .bytes = workload.bytes(),
                 .run_bytes = workload.run_bytes()};
  for (int round = -1; round < rounds; ++round) {  // The first only warms up.
    const auto src_blocks = workload.block_table(round);
    const auto dst_blocks = workload.block_table(~round);
    dst.poison();
    const Stopwatch stopwatch;
    KVLANE_TRY(insert_blocks_to_device(src_arrays, dst_arrays, src_blocks, dst_blocks,
                                       {.threads = threads}));
    const double seconds = stopwatch.seconds();
    KVLANE_TRY(dst.verify(src_blocks, dst_blocks));
    const double ceiling_seconds = time_memcpy(dst, row.bytes, threads);
    if (round >= 0) row.add(seconds, ceiling_seconds);
  }
  return row;
}

// Within a host, it is held against memcpy unless it takes TCP. Between two, against TCP.
Result<Comparison> compare_hand_off(ProcessPair& pair, int rounds, const Route& route) {
  const Workload& workload = pair.decode().workload();
  // This one pays for first contact, and shows which transport the reference must be for.
  KVLANE_ASSIGN(const HandOff first, pair.hand_off({route}, rounds));
  const bool tcp = pair.prefill_pid() < 0 || first.transport.find("tcp") != std::string::npos;
  const int threads = route.mapped ? default_threads() : 1;
  Comparison row{.name = "hand-off",
                 .path = first.transport,
                 .ceiling = tcp ? "one TCP stream" : "memcpy, " + count_threads(threads),
                 .bytes = workload.bytes(),
                 .run_bytes = workload.run_bytes()};
  for (int round = 0; round < rounds; ++round) {
    KVLANE_ASSIGN(const HandOff timed, pair.hand_off({route}, round));
    KVLANE_ASSIGN(const double ceiling,
                  tcp ? pair.stream() : time_memcpy(**pair.decode().pool(), row.bytes, threads));
    row.add(timed.seconds, ceiling);
  }
  return row;
}

Result<> measure_idle(ProcessPair& pair, BenchReport& report) {
  KVLANE_ASSIGN(const auto before, pair.usage());
  const Stopwatch stopwatch;
  // Long enough to hold a heartbeat.
  std::this_thread::sleep_for(std::chrono::seconds(3));
  KVLANE_ASSIGN(const auto after, pair.usage());
  for (std::size_t side = 0; side < after.size(); ++side) {
    const double cores = (after[side].cpu_seconds - before[side].cpu_seconds) / stopwatch.seconds();
    report.idle_cores = std::max(report.idle_cores, cores);
    report.staging_bytes = std::max(report.staging_bytes, after[side].staging_bytes);
  }
  return {};
}

Result<> measure_hand_offs(const BenchOptions& options, BenchReport& report) {
  KVLANE_ASSIGN(const auto pair, ProcessPair::start(report.workload, options.agent));
  std::vector<Route> routes = local_routes();
  const bool both = options.agent.transport == "auto" && options.agent.provider.empty();
  if (both) routes.push_back({.transport = "libfabric", .shared_memory = false});
  for (const Route& route : routes) {
    auto row = compare_hand_off(*pair, options.rounds, route);
    if (!row && !route.transport.empty() && row.error().kind == ErrorKind::unsupported) continue;
    KVLANE_ASSIGN(report.comparisons.emplace_back(), std::move(row));
  }
  return measure_idle(*pair, report);
}

// Resharding, conversion and streaming, each against a plain hand-off in the same round.
Result<> compare_variants(ProcessPair& pair, const Workload& workload, int rounds,
                          const Route& route, std::vector<Comparison>& rows) {
  constexpr std::int64_t kRanks = 4;
  const std::int64_t run_bytes = workload.run_bytes();
  std::array<std::pair<Comparison, Variant>, 3> cases{{
      {{.name = "TP 1 to 4",
        .ceiling = "TP 1 to 1",
        .run_bytes = workload.geometry.row_bytes() / kRanks},
       {route, kRanks}},
      {{.name = "to FP8", .ceiling = "to BF16", .run_bytes = run_bytes}, {route, 1, true}},
      {{.name = "streamed", .ceiling = "all at once", .run_bytes = run_bytes, .times_a_tail = true},
       {route}},
  }};
  for (int round = -1; round < rounds; ++round) {  // The first only warms up.
    KVLANE_ASSIGN(const HandOff plain, pair.hand_off({route}, round));
    // Layers come at half the link's speed.
    cases[2].second.layer_seconds =
        2 * plain.seconds / static_cast<double>(workload.geometry.layers);
    for (auto& [row, variant] : cases) {
      KVLANE_ASSIGN(const HandOff timed, pair.hand_off(variant, round));
      if (round < 0) continue;
      row.path = timed.transport;
      row.bytes = workload.bytes();
      row.add(timed.seconds, plain.seconds);
    }
  }
  for (auto& [row, variant] : cases) rows.push_back(std::move(row));
  return {};
}

// As many bytes, in a shape of their own, which gives each of four ranks 256 bytes of a token.
Result<> measure_variants(const BenchOptions& options, BenchReport& report) {
  Workload workload = report.workload;
  workload.geometry = {.layers = 32, .planes = 2, .kv_heads = 4, .head_size = 128};
  workload.tokens =
      std::max<std::int64_t>(1, report.workload.bytes() / workload.geometry.token_bytes());
  KVLANE_ASSIGN(const auto pair, ProcessPair::start(workload, options.agent));
  for (const bool shared_memory : {true, false}) {
    KVLANE_TRY(compare_variants(*pair, workload, options.rounds, {.shared_memory = shared_memory},
                                report.comparisons));
  }
  return {};
}

}  // namespace

Result<Workload> workload_of(const BenchOptions& options) {
  Workload workload{.block_size = options.block_size, .tokens = options.tokens};
  KVLANE_ASSIGN(workload.geometry, Geometry::load(options.model));
  if (!options.dtype.empty()) {
    KVLANE_ASSIGN(workload.geometry.dtype, parse_dtype(options.dtype));
  }
  if (workload.tokens == 0)
    workload.tokens =
        std::max<std::int64_t>(1, (options.mib << 20) / workload.geometry.token_bytes());
  return workload;
}

Result<> bench(const BenchOptions& options) {
  // Its own conversion to FP8 is nothing to warn of.
  setenv("KVLANE_LOG", "error", /*replace=*/0);
  BenchReport report;
  KVLANE_ASSIGN(report.workload, workload_of(options));
  KVLANE_TRY(measure_hand_offs(options, report));
  KVLANE_TRY(measure_variants(options, report));
  const int threads = options.threads == 0 ? default_threads() : options.threads;
  KVLANE_ASSIGN(report.comparisons.emplace_back(),
                compare_insert(report.workload, options.rounds, threads));
  fmt::print("{}", options.json ? report.json() : report.table());
  return {};
}

// Each agent listens where the socket has shown that the other host reaches it.
Result<> bench_listen(const BenchOptions& options) {
  KVLANE_ASSIGN(const Address listen, within("--listen", Address::parse(options.listen)));
  KVLANE_TRY(check_range("--listen's port", listen.port, 1, 65534));
  AgentOptions agent = options.agent;
  agent.advertise = "127.0.0.1";
  agent.listen = Address{listen.host, static_cast<std::uint16_t>(listen.port + 1)}.format();
  // So that a wrong option shows now, and not once the other host has called.
  KVLANE_TRY(Side({{"", 1, 1, 1, 1}, 1, 1}, agent).agent({}, {}));
  fmt::print(stderr, "Waiting on {} for `kvlane bench --connect`.\n", listen.format());
  KVLANE_ASSIGN(const Socket socket, Socket::accept_one(listen));
  Address here = socket.local_address();
  ++here.port;
  agent.listen = agent.advertise = here.format();
  return serve_prefill(socket, agent);
}

Result<> bench_connect(const BenchOptions& options) {
  BenchReport report;
  KVLANE_ASSIGN(report.workload, workload_of(options));
  KVLANE_ASSIGN(const Address there, within("--connect", Address::parse(options.connect)));
  KVLANE_ASSIGN(Socket socket, Socket::connect_to(there));
  AgentOptions agent = options.agent;
  agent.listen = Address{socket.local_address().host, 0}.format();
  agent.peers = {Address{there.host, static_cast<std::uint16_t>(there.port + 1)}.format()};
  KVLANE_ASSIGN(const auto pair, ProcessPair::join(std::move(socket), report.workload, agent));
  KVLANE_ASSIGN(report.comparisons.emplace_back(),
                compare_hand_off(*pair, options.rounds, {.shared_memory = false}));
  KVLANE_TRY(measure_idle(*pair, report));
  fmt::print("{}", options.json ? report.json() : report.table());
  return {};
}

}  // namespace kvlane::harness
