#include "device/work.h"

#include <algorithm>
#include <array>
#include <deque>

#include "core/error.h"
#include "core/thread_pool.h"
#include "kernels/copy.h"

namespace kvlane {
namespace {

constexpr std::uint32_t kPcieBlocks = 64;
constexpr std::int64_t kPieceBytes = 8 << 20;
constexpr std::int64_t kTaskBytes = 512 << 10;

void copy_on_host(Direction direction, std::span<const Walk> walks, std::int64_t offset,
                  std::span<std::byte> piece, int threads) {
  parallel_for(divide_up(std::ssize(piece), kTaskBytes), threads, [&](std::int64_t task) {
    const std::int64_t at = task * kTaskBytes;
    copy_dense(direction, walks, offset + at,
               piece.subspan(at, std::min(kTaskBytes, std::ssize(piece) - at)),
               direction == Direction::gather ? Stores::cached : stores_for(std::ssize(piece)));
  });
}

Result<> copy_flat(Gpu& gpu, Direction direction, const std::byte* on_gpu,
                   std::span<const std::byte> on_host) {
  KVLANE_ASSIGN(const auto stream, gpu.make_stream());
  const Walk device = Walk::flat({on_gpu, on_host.size()});
  const Walk host = Walk::flat(on_host);
  return copy_through_scratch(gpu, *stream, direction, {&device, 1}, {&host, 1}, host.bytes(), 1);
}

}  // namespace

Work::~Work() {
  // If even that fails, the GPU may yet touch the scratch, so it is never used again.
  if (!sealed_ && !wait()) return;
  for (const Scratch& taken : taken_) gpu_.give_back(taken, idle_ ? nullptr : sealed_);
}

Result<Scratch> Work::scratch(std::size_t bytes) {
  KVLANE_ASSIGN(const Scratch taken, gpu_.take_scratch(bytes, throttled_));
  return taken_.emplace_back(taken);
}

Result<> Work::run(const cuda::Moves& moves, bool crosses_pcie) {
  if (moves.slabs() == 0) return {};
  const std::size_t bytes = moves.table_bytes();
  KVLANE_ASSIGN(const Scratch table, scratch(bytes));
  const cuda::Kernel kernel = moves.write_table(table.host, table.device);
  KVLANE_TRY(copy(table.device, table.host, bytes));
  return stream_.launch(kernel,
                        crosses_pcie ? std::min(moves.slabs(), kPcieBlocks) : moves.slabs());
}

Result<> Work::seal() {
  KVLANE_ASSIGN(sealed_, stream_.record());
  return {};
}

Result<> Work::wait() {
  if (!idle_) KVLANE_TRY(sealed_ ? sealed_->wait() : stream_.finish());
  idle_ = true;
  return {};
}

Result<> overlap(Gpu& gpu, std::span<Stream* const> streams, std::int64_t steps,
                 const BeginStep& begin) {
  struct Flight {
    Flight(Gpu& owner, Stream& stream) : work(owner, stream) {}

    Work work;
    FinishStep finish;
  };
  std::deque<Flight> flights;
  const auto start = [&](std::int64_t step) -> Result<> {
    Flight& flight = flights.emplace_back(gpu, *streams[step % std::ssize(streams)]);
    KVLANE_ASSIGN(flight.finish, begin(flight.work, step));
    return flight.work.seal();
  };

  Result<> outcome;
  for (std::int64_t step = 0; (outcome && step < steps) || !flights.empty(); flights.pop_front()) {
    while (outcome && step < steps && flights.size() < streams.size()) outcome = start(step++);
    Flight& oldest = flights.front();
    if (Result<> waited = oldest.work.wait(); outcome) outcome = std::move(waited);
    if (outcome) outcome = oldest.finish();
  }
  return outcome;
}

Result<> copy_through_scratch(Gpu& gpu, Stream& stream, Direction direction,
                              std::span<const Walk> on_gpu, std::span<const Walk> on_host,
                              std::int64_t bytes, int threads) {
  const auto begin = [&](Work& work, std::int64_t piece) -> Result<FinishStep> {
    const std::int64_t offset = piece * kPieceBytes;
    const std::int64_t length = std::min(kPieceBytes, bytes - offset);
    KVLANE_ASSIGN(const Scratch scratch, work.scratch(length));
    const std::span pinned(scratch.host, static_cast<std::size_t>(length));
    if (direction == Direction::scatter)
      copy_on_host(Direction::gather, on_host, offset, pinned, threads);
    cuda::Moves moves;
    moves.copy_dense(direction, on_gpu, offset, pinned);
    KVLANE_TRY(work.run(moves, /*crosses_pcie=*/true));
    return FinishStep([=] {
      if (direction == Direction::gather)
        copy_on_host(Direction::scatter, on_host, offset, pinned, threads);
      return Result<>();
    });
  };
  // The stream may yet be filling the host's side, some of which may be pinned.
  if (direction == Direction::scatter) KVLANE_TRY(stream.finish());
  return overlap(gpu, std::array{&stream, &stream}, divide_up(bytes, kPieceBytes), begin);
}

Result<> upload(Gpu& gpu, std::span<const std::byte> from, std::byte* to) {
  return copy_flat(gpu, Direction::scatter, to, from);
}

Result<> download(Gpu& gpu, const std::byte* from, std::span<std::byte> to) {
  return copy_flat(gpu, Direction::gather, from, to);
}

}  // namespace kvlane
