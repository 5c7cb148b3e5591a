// Times each path turn about with the machine's own ceiling for it.
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "cli/bench_report.h"
#include "cli/commands.h"
#include "cli/process_pair.h"
#include "core/error.h"
#include "core/thread_pool.h"

namespace kvlane::cli {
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
    if (round < 0) continue;
    row.seconds.push_back(seconds);
    row.ceiling_seconds.push_back(ceiling_seconds);
  }
  return row;
}

Result<Comparison> compare_hand_off(ProcessPair& pair, const Workload& workload, int rounds,
                                    bool shared_memory) {
  // This one pays for first contact, and shows which transport the ceiling must be for.
  KVLANE_ASSIGN(const HandOff first, pair.hand_off({shared_memory}, rounds));
  const bool tcp = first.transport.find("tcp") != std::string::npos;
  Comparison row{.name = "hand-off",
                 .path = first.transport,
                 .ceiling = tcp ? "one TCP stream" : "memcpy, 1 thread",
                 .bytes = workload.bytes(),
                 .run_bytes = workload.run_bytes()};
  for (int round = 0; round < rounds; ++round) {
    KVLANE_ASSIGN(const HandOff timed, pair.hand_off({shared_memory}, round));
    row.seconds.push_back(timed.seconds);
    if (tcp) {
      KVLANE_ASSIGN(const double sleeping, pair.stream(/*spin=*/false));
      KVLANE_ASSIGN(const double spinning, pair.stream(/*spin=*/true));
      row.ceiling_seconds.push_back(std::min(sleeping, spinning));
    } else {
      row.ceiling_seconds.push_back(time_memcpy(pair.decode_pool(), row.bytes, 1));
    }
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

Result<> measure_hand_offs(int rounds, BenchReport& report) {
  KVLANE_ASSIGN(const auto pair, ProcessPair::start(report.workload));
  for (const bool shared_memory : {true, false}) {
    KVLANE_ASSIGN(Comparison row, compare_hand_off(*pair, report.workload, rounds, shared_memory));
    report.comparisons.push_back(std::move(row));
  }
  return measure_idle(*pair, report);
}

// Resharding, conversion and streaming, each against a plain hand-off in the same round.
Result<> compare_variants(ProcessPair& pair, const Workload& workload, int rounds,
                          bool shared_memory, std::vector<Comparison>& rows) {
  constexpr std::int64_t kRanks = 4;
  const std::int64_t run_bytes = workload.run_bytes();
  std::array<std::pair<Comparison, Variant>, 3> cases{{
      {{.name = "TP 1 to 4",
        .ceiling = "TP 1 to 1",
        .run_bytes = workload.geometry.row_bytes() / kRanks},
       {shared_memory, kRanks}},
      {{.name = "to FP8", .ceiling = "to BF16", .run_bytes = run_bytes}, {shared_memory, 1, true}},
      {{.name = "streamed", .ceiling = "all at once", .run_bytes = run_bytes}, {shared_memory}},
  }};
  for (int round = -1; round < rounds; ++round) {  // The first only warms up.
    KVLANE_ASSIGN(const HandOff plain, pair.hand_off({shared_memory}, round));
    // Layers come at half the link's speed.
    cases[2].second.layer_seconds =
        2 * plain.seconds / static_cast<double>(workload.geometry.layers);
    for (auto& [row, variant] : cases) {
      KVLANE_ASSIGN(const HandOff timed, pair.hand_off(variant, round));
      if (round < 0) continue;
      row.path = timed.transport;
      row.bytes = workload.bytes();
      row.seconds.push_back(timed.seconds);
      row.ceiling_seconds.push_back(plain.seconds);
    }
  }
  for (auto& [row, variant] : cases) rows.push_back(std::move(row));
  return {};
}

// As many bytes, in a shape of their own, which gives each of four ranks 256 bytes of a token.
Result<> measure_variants(int rounds, BenchReport& report) {
  Workload workload = report.workload;
  workload.geometry = {.layers = 32, .planes = 2, .kv_heads = 4, .head_size = 128};
  workload.tokens =
      std::max<std::int64_t>(1, report.workload.bytes() / workload.geometry.token_bytes());
  KVLANE_ASSIGN(const auto pair, ProcessPair::start(workload));
  for (const bool shared_memory : {true, false}) {
    KVLANE_TRY(compare_variants(*pair, workload, rounds, shared_memory, report.comparisons));
  }
  return {};
}

}  // namespace

Result<> bench(const BenchOptions& options) {
  // Its own conversion to FP8 is nothing to warn of.
  setenv("KVLANE_LOG", "error", /*replace=*/0);
  BenchReport report;
  Workload& workload = report.workload;
  KVLANE_ASSIGN(workload.geometry, Geometry::load(options.model));
  if (!options.dtype.empty()) {
    KVLANE_ASSIGN(workload.geometry.dtype, parse_dtype(options.dtype));
  }
  workload.block_size = options.block_size;
  workload.tokens = options.tokens;
  if (workload.tokens == 0) {
    workload.tokens =
        std::max<std::int64_t>(1, (options.mib << 20) / workload.geometry.token_bytes());
  }

  KVLANE_TRY(measure_hand_offs(options.rounds, report));
  KVLANE_TRY(measure_variants(options.rounds, report));
  const int threads = options.threads == 0 ? default_threads() : options.threads;
  KVLANE_ASSIGN(Comparison insert, compare_insert(workload, options.rounds, threads));
  report.comparisons.push_back(std::move(insert));
  fmt::print("{}", options.json ? report.json() : report.table());
  return {};
}

}  // namespace kvlane::cli
