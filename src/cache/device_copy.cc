#include "cache/device_copy.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "device/after.h"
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

// The source's GPU gathers each piece into pinned memory, and the destination's scatters it.
Result<> copy_by_way_of_host(Gpu& from, const CopySide& src, Gpu& to, const CopySide& dst,
                             std::int64_t bytes, Stream& scatters) {
  constexpr std::int64_t kPieceBytes = 8 << 20;
  KVLANE_TRY(scatters.finish());  // What the caller named may still be writing the source.
  KVLANE_ASSIGN(const auto gathers, from.make_stream());
  const auto begin = [&](Work& gather, std::int64_t piece) -> Result<FinishStep> {
    const std::int64_t offset = piece * kPieceBytes;
    const std::size_t length = std::min(kPieceBytes, bytes - offset);
    KVLANE_ASSIGN(const Scratch scratch, gather.scratch(length));
    const auto move = [=](Work& work, Direction direction, const CopySide& side) {
      cuda::Moves moves;
      moves.copy_dense(direction, side.walks, offset, {scratch.host, length});
      return work.run(moves, /*crosses_pcie=*/true);
    };
    KVLANE_TRY(move(gather, Direction::gather, src));
    return FinishStep([&, move]() -> Result<> {
      Work scatter(to, scatters);
      KVLANE_TRY(move(scatter, Direction::scatter, dst));
      return scatter.wait();
    });
  };
  return overlap(from, std::array{gathers.get(), gathers.get()}, divide_up(bytes, kPieceBytes),
                 begin);
}

// `stream` is the destination's. One launch does it all if that GPU can read the other.
Result<> copy_between_gpus(Gpu& from, const CopySide& src, Gpu& to, const CopySide& dst,
                           std::int64_t bytes, Stream& stream) {
  KVLANE_TRY(wait_for(&from, {}));
  const auto reached = [&](const View& view) { return to.reaches(view.extent()).value_or(false); };
  if (!to.open_peer(from) || !std::ranges::all_of(src.arrays, reached))
    return copy_by_way_of_host(from, src, to, dst, bytes, stream);
  cuda::Moves moves;
  moves.copy(src.walks, 0, dst.walks, 0, bytes);
  Work work(to, stream);
  KVLANE_TRY(work.run(moves));
  return work.wait();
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
  Gpu& gpu = *runner;
  KVLANE_ASSIGN(const auto stream, gpu.borrow_stream(after.stream));
  if (after.event != nullptr) KVLANE_TRY(stream->wait_for(after.event));
  if (from != nullptr && to != nullptr && from != to)
    return copy_between_gpus(*from, src, *to, dst, bytes, *stream);

  const bool crosses_pcie = from != to;
  const CopySide& host = to == nullptr ? dst : src;
  if (crosses_pcie && !gpu.holds_all(MemoryKind::pinned, host.arrays).value_or(false)) {
    return copy_through_scratch(gpu, *stream,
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
