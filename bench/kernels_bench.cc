// The kernels on one thread, copies by run length and kind of store, beside a flat memcpy.
// To compare rows, interleave them:
//   build/bench/kernels_bench --benchmark_repetitions=5 --benchmark_enable_random_interleaving
#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include <benchmark/benchmark.h>

#include "kernels/convert.h"
#include "kernels/copy.h"
#include "memory/host_buffer.h"

namespace kvlane {
namespace {

constexpr std::int64_t kBytes = std::int64_t{256} << 20;
constexpr std::int64_t kChunkBytes = std::int64_t{512} << 10;

// kBytes in runs at random places of a pool twice as large.
struct Pool {
  Pool(std::int64_t run_bytes, std::uint64_t seed)
      : memory(HostBuffer::allocate(2 * kBytes).value()), blocks(2 * kBytes / run_bytes) {
    std::ranges::fill(memory.bytes(), std::byte{1});
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), std::mt19937_64(seed));
    walks.push_back({.base = memory.bytes().data(),
                     .blocks = blocks.data(),
                     .block_stride_bytes = run_bytes,
                     .tiles = kBytes / run_bytes,
                     .tile = Tile::of({}, run_bytes)});
  }

  HostBuffer memory;
  std::vector<std::int64_t> blocks;
  std::vector<Walk> walks;
};

template <class Work>
void measure(benchmark::State& state, Work work) {
  while (state.KeepRunning()) {
    work();
    benchmark::ClobberMemory();
  }
  state.SetBytesProcessed(state.iterations() * kBytes);
}

Stores stores_of(const benchmark::State& state) {
  return state.range(1) == 0 ? Stores::cached : Stores::non_temporal;
}

void flat_memcpy(benchmark::State& state) {
  const Pool pool(kBytes, 1);
  std::byte* bytes = pool.memory.bytes().data();
  measure(state, [&] { std::memcpy(bytes + kBytes, bytes, kBytes); });
}

void copy_blocks(benchmark::State& state) {
  const Pool src(state.range(0), 1);
  const Pool dst(state.range(0), 2);
  measure(state, [&] { copy(src.walks, dst.walks, 0, kBytes, stores_of(state)); });
}

template <bool kGather>
void move_chunks(benchmark::State& state) {
  const Pool pool(state.range(0), 1);
  const HostBuffer slot = HostBuffer::allocate(kChunkBytes).value();
  measure(state, [&] {
    for (std::int64_t offset = 0; offset < kBytes; offset += kChunkBytes) {
      benchmark::DoNotOptimize(
          kGather ? gather(pool.walks, offset, slot.bytes(), 1, stores_of(state))
                  : scatter(slot.bytes(), pool.walks, offset, 1, stores_of(state)));
    }
  });
}

// Counted in the bytes that are read.
void bf16_to_fp8(benchmark::State& state) {
  const Pool pool(kBytes, 1);
  std::byte* bytes = pool.memory.bytes().data();
  std::fill_n(bytes, kBytes, std::byte{0x3D});
  measure(state, [&] {
    convert(bytes, DType::bfloat16, bytes + kBytes, DType::float8_e4m3fn, kBytes / 2, {1, 0.3F});
  });
}

void over_runs(benchmark::internal::Benchmark* benchmark) {
  benchmark->ArgNames({"run", "non_temporal"})
      ->ArgsProduct({{256, 4 << 10, 32 << 10, 1 << 20}, {0, 1}})
      ->Unit(benchmark::kMillisecond);
}

BENCHMARK(flat_memcpy)->Unit(benchmark::kMillisecond);
BENCHMARK(bf16_to_fp8)->Unit(benchmark::kMillisecond);
BENCHMARK(copy_blocks)->Apply(over_runs);
BENCHMARK(move_chunks<true>)->Name("gather")->Apply(over_runs);
BENCHMARK(move_chunks<false>)->Name("scatter")->Apply(over_runs);

}  // namespace
}  // namespace kvlane
