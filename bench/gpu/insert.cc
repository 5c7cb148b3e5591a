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

void run(Gpu& gpu, const Case& one) {
  const Pool src(gpu, one.from, one.dtype, one.bytes);
  const Pool dst(gpu, one.to, one.dtype, one.bytes, one.transposes);
  const Pool flat_src(gpu, std::min(one.from, Place::pinned), one.dtype, one.bytes / 2);
  const Pool flat_dst(gpu, std::min(one.to, Place::pinned), one.dtype, one.bytes / 2);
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
      one.name, one.bytes * one.calls,
      [&] {
        return time([&] {
          return insert_blocks_to_device(sources, targets, from, to, {.after = {stream->handle()}});
        });
      },
      [&] {
        return time([&] { return stream->copy(flat_dst.data(), flat_src.data(), one.bytes); });
      });
  dst.verify(to);
}

}  // namespace

void compare_inserts(Gpu& gpu) {
  using enum Place;
  constexpr std::int64_t kSmall = 256 << 20;
  print_heading("insert_blocks_to_device, 1 GiB unless stated", "flat");
  for (const Case& one : std::to_array<Case>(
           {{.name = "within the GPU, runs of 32 KiB, 8 calls queued", .calls = 8},
            {.name = "within the GPU, FP8, 16 KiB, 8 calls queued",
             .dtype = DType::float8_e4m3fn,
             .calls = 8},
            {.name = "within the GPU, 256 B, 8 calls queued", .calls = 8, .transposes = true},
            {.name = "within the GPU, 32 KiB, one call"},
            {.name = "within the GPU, 32 KiB, one call of 256 MiB", .bytes = kSmall},
            {.name = "pinned to GPU, 32 KiB, 256 MiB", .from = pinned, .bytes = kSmall},
            {.name = "GPU to pinned, 32 KiB, 256 MiB", .to = pinned, .bytes = kSmall},
            {.name = "pinned to GPU, 256 B, 256 MiB",
             .from = pinned,
             .bytes = kSmall,
             .transposes = true},
            {.name = "pageable to GPU, 32 KiB, 256 MiB", .from = pageable, .bytes = kSmall},
            {.name = "GPU to pageable, 32 KiB, 256 MiB", .to = pageable, .bytes = kSmall}}))
    run(gpu, one);
  fmt::print("The targets are 0.85 within the GPU, and 0.9 with pinned memory.\n");
}

}  // namespace kvlane::bench
