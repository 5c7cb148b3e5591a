#include "cache/device_copy.h"

#include "core/error.h"
#include "device/work.h"

namespace kvlane {
namespace {

// Null for the host.
Result<Gpu*> gpu_of(const CopySide& side) {
  KVLANE_ASSIGN(Gpu* const gpu, Gpu::open(side.arrays.front().device));
  if (gpu == nullptr) return gpu;
  KVLANE_ASSIGN(const bool held, gpu->holds_all(MemoryKind::device, side.arrays));
  for (std::size_t i = 0; i < side.arrays.size(); ++i) {
    if (!held) KVLANE_TRY(gpu->check_holds(side.arrays[i]));
    KVLANE_TRY(check_block_bytes(side.walks[i].tile.bytes));
  }
  return gpu;
}

}  // namespace

// A walk may take in two planes.
Result<> check_block_bytes(std::int64_t bytes) {
  return check_range("on a GPU, the bytes in one block of an array", bytes, 0,
                     cuda::kMaxBlockBytes / 2);
}

Result<> copy_on_gpu(const CopySide& src, const CopySide& dst, std::int64_t bytes,
                     const After& after, int threads) {
  const Device first = dst.arrays.front().device;
  KVLANE_ASSIGN(Gpu* const runner,
                Gpu::open(first != Device{} ? first : src.arrays.front().device));
  KVLANE_ASSIGN(const auto visit, Gpu::visit(runner));
  KVLANE_ASSIGN(Gpu* const from, within("source", gpu_of(src)));
  KVLANE_ASSIGN(Gpu* const to, within("destination", gpu_of(dst)));
  if (from != nullptr && to != nullptr && from != to) {
    return fail(ErrorKind::unsupported,
                "the source is on {} and the destination on {}; between two GPUs, hand the blocks "
                "from one agent to another",
                name(from->device()), name(to->device()));
  }
  Gpu& gpu = *runner;
  KVLANE_ASSIGN(const auto stream, gpu.borrow_stream(after.stream));
  if (after.event != nullptr) KVLANE_TRY(stream->wait_for(after.event));

  const bool crosses_pcie = from != to;
  const CopySide& host = to == nullptr ? dst : src;
  if (crosses_pcie && !gpu.holds_all(MemoryKind::pinned, host.arrays).value_or(false)) {
    return copy_through_staging(gpu, *stream,
                                to == nullptr ? Direction::gather : Direction::scatter,
                                (to == nullptr ? src : dst).walks, host.walks, bytes, threads);
  }
  // A kernel reaches pinned memory by itself, and unlike a copy engine needs no long runs.
  cuda::Moves moves;
  moves.copy(src.walks, 0, dst.walks, 0, bytes);
  Work work(gpu, *stream);
  work.throttle();
  KVLANE_TRY(work.run(moves, crosses_pcie));
  return crosses_pcie ? work.wait() : work.seal();
}

}  // namespace kvlane
