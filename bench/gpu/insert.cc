// insert_blocks_to_device against one cudaMemcpyAsync of as many contiguous bytes.
#include "bench/gpu/pool.h"

namespace kvlane::bench {
namespace {

struct Case {
  std::string_view name;
  Place from = Place::device;
  Place to = Place::device;
  DType dtype = DType::bfloat16;
  std::int64_t bytes = std::int64_t{1} << 30;
  int calls = 1;  // In a row, before the stream is waited for.
  bool transposes = false;
};

TensorTuple planes_of(const Pool& pool) {
  TensorTuple planes;
  for (std::int64_t index = 0; index < kPlanes; ++index) planes.emplace_back(pool.plane(index));
  return planes;
}

void run_insert(Case one, Effort effort) {
  Gpu& gpu = *must(Gpu::open({DeviceKind::cuda}));
  one.bytes /= effort.divisor;
  const Pool src(gpu, one.from, one.dtype, one.bytes);
  const Pool dst(gpu, one.to, one.dtype, one.bytes, one.transposes);
  const Pool flat_src(gpu, std::min(one.from, Place::pinned), one.dtype, one.bytes);
  const Pool flat_dst(gpu, std::min(one.to, Place::pinned), one.dtype, one.bytes);
  const Blocks from = src.draw(1);
  const Blocks to = dst.draw(2);
  src.fill(from);
  dst.fill({});
  const BlockArrays sources = planes_of(src);
  const BlockArrays targets = planes_of(dst);
  const auto stream = must(gpu.make_stream());
  const auto time = [&](const std::function<Result<>()>& call) {
    return seconds_of([&] {
      for (int i = 0; i < one.calls; ++i) must(call());
      must(must(stream->record())->wait());
    });
  };
  compare(
      effort, one.bytes * one.calls,
      [&] {
        return time([&] {
          return insert_blocks_to_device(sources, targets, from, to, {.after = {stream->handle()}});
        });
      },
      "flat_copy",
      [&] {
        return time([&] { return stream->copy(flat_dst.data(), flat_src.data(), one.bytes); });
      });
  dst.verify(to);
}

}  // namespace

std::vector<Benchmark> insert_benchmarks() {
  using enum Place;
  constexpr std::int64_t kSmall = 256 << 20;
  std::vector<Benchmark> all;
  for (const Case& one : std::to_array<Case>(
           {{.name = "within the GPU, runs of 32 KiB, 8 calls queued", .calls = 8},
            {.name = "within the GPU, FP8, runs of 16 KiB, 8 calls queued",
             .dtype = DType::float8_e4m3fn,
             .calls = 8},
            {.name = "within the GPU, runs of 256 B, 8 calls queued",
             .calls = 8,
             .transposes = true},
            {.name = "within the GPU, runs of 32 KiB, one call"},
            {.name = "within the GPU, runs of 32 KiB, one call", .bytes = kSmall},
            {.name = "pinned to GPU, runs of 32 KiB", .from = pinned, .bytes = kSmall},
            {.name = "GPU to pinned, runs of 32 KiB", .to = pinned, .bytes = kSmall},
            {.name = "pinned to GPU, runs of 256 B",
             .from = pinned,
             .bytes = kSmall,
             .transposes = true},
            {.name = "pageable to GPU, runs of 32 KiB", .from = pageable, .bytes = kSmall},
            {.name = "GPU to pageable, runs of 32 KiB", .to = pageable, .bytes = kSmall}}))
    all.push_back({fmt::format("block copy of {} MiB: {}", one.bytes >> 20, one.name),
                   std::bind_front(run_insert, one)});
  return all;
}

}  // namespace kvlane::bench
