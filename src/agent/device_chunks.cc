#include "agent/device_chunks.h"

#include <algorithm>
#include <cstring>
#include <thread>
#include <utility>

#include "core/error.h"
#include "transport/transport.h"

namespace kvlane {
namespace {

constexpr std::size_t kStreams = 2;  // One copies while the other computes.
constexpr std::ptrdiff_t kMostInserts = 8;

}  // namespace

Result<std::unique_ptr<DeviceChunks>> DeviceChunks::create(const LocalCache& cache) {
  std::unique_ptr<DeviceChunks> chunks(new DeviceChunks(cache));
  while (chunks->streams_.size() < kStreams) {
    KVLANE_ASSIGN(chunks->streams_.emplace_back(), cache.gpu->make_stream());
  }
  // Now, since an engine may later have filled the GPU. That is enough for one peer each way.
  KVLANE_TRY(cache.gpu->reserve_staging(transport::kSlotBytes, kMostInserts + kMostAhead));
  KVLANE_TRY(cache.gpu->reserve_staging(1, kMostInserts + kMostAhead));
  return chunks;
}

DeviceChunks::Flight DeviceChunks::begin(Done done) {
  return {std::make_shared<Staged>(*cache_.gpu, *streams_[turn_++ % kStreams]), std::move(done)};
}

Result<> DeviceChunks::queue(Direction direction, const protocol::Chunk& chunk, ChunkHeader header,
                             std::span<const std::byte> payload, Staged& staged) {
  Work& work = staged.work;
  KVLANE_ASSIGN(const StagingPair staging, work.stage(transport::kSlotBytes));
  const std::span<std::byte> on_device(staging.device + sizeof header, chunk.range.bytes);
  staged.bytes = {staged.on_device ? staging.device : staging.host,
                  sizeof header + on_device.size()};
  header.payload_sum = {};
  std::memcpy(staging.host, &header, sizeof header);
  std::ranges::copy(payload, staging.host + sizeof header);
  KVLANE_TRY(work.copy(staging.device, staging.host, sizeof header + payload.size()));

  cuda::Moves moves;
  chunk.selection->add_moves(direction, cache_, chunk.range.offset, on_device, moves);
  KVLANE_TRY(work.run(moves));
  KVLANE_TRY(work.launch(
      cuda::Sum{on_device.data(), chunk.range.bytes, header.payload_seed(),
                reinterpret_cast<Checksum*>(staging.device + offsetof(ChunkHeader, payload_sum))}));
  if (!staged.on_device)
    KVLANE_TRY(work.copy(staging.host, staging.device, staged.bytes.size() - payload.size()));
  return work.seal();
}

void DeviceChunks::launch(Flight flight, const Result<>& queued) {
  moved_at_ = Clock::now();
  if (queued) return flights_.push_back(std::move(flight));
  std::ignore = flight.staged->work.wait();  // Some of it may have been queued.
  end(flight, queued);
}

void DeviceChunks::end(const Flight& flight, const Result<>& outcome) {
  flight.staged->packed = outcome.has_value();
  if (!outcome) return flight.done(outcome.error().within("the GPU failed"));
  if (!flight.expected) return flight.done(true);
  ChunkHeader header;
  std::memcpy(&header, flight.staged->bytes.data(), sizeof header);
  flight.done(header.payload_sum == *flight.expected);
}

std::shared_ptr<const DeviceChunks::Staged> DeviceChunks::pack(const protocol::Chunk& chunk,
                                                               bool on_device, Done done) {
  Flight flight = begin(std::move(done));
  auto staged = flight.staged;
  staged->on_device = on_device;
  launch(std::move(flight),
         queue(Direction::gather, chunk, ChunkHeader::of(chunk.range), {}, *staged));
  return staged;
}

void DeviceChunks::unpack(const protocol::Chunk& chunk, const ChunkHeader& header,
                          std::span<const std::byte> bytes, Done done) {
  const auto inserts = [](const Flight& flight) { return flight.expected.has_value(); };
  if (std::ranges::count_if(flights_, inserts) == kMostInserts) {
    const auto oldest = std::ranges::find_if(flights_, inserts);
    end(*oldest, oldest->staged->work.wait());
    flights_.erase(oldest);
  }
  Flight flight = begin(std::move(done));
  flight.expected = header.payload_sum;
  const Result<> queued =
      queue(Direction::scatter, chunk, header, bytes.subspan(sizeof header), *flight.staged);
  launch(std::move(flight), queued);
}

void DeviceChunks::pause() const {
  using std::chrono_literals::operator""us;
  if (Clock::now() - moved_at_ > 500us) return std::this_thread::sleep_for(50us);
  std::this_thread::yield();
}

// Oldest first. They share the GPU, so one that is done rarely waits long behind one that isn't.
void DeviceChunks::retire(bool wait) {
  for (; !flights_.empty(); flights_.pop_front()) {
    Work& work = flights_.front().staged->work;
    if (!wait && !work.done().value_or(true)) return;
    end(flights_.front(), work.wait());
    moved_at_ = Clock::now();
  }
}

}  // namespace kvlane
