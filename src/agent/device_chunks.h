// Chunks of a cache in a GPU's memory. Several are on their way at once, so that kernels, PCIe and
// the wire overlap.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "agent/chunk.h"
#include "device/work.h"

namespace kvlane {

// For the data thread alone.
class DeviceChunks {
 public:
  // Called once the GPU has left the cache alone, with whether the chunk is intact.
  using Done = std::function<void(const Result<bool>&)>;

  // A header and its payload. It keeps its staging while anyone holds it.
  struct Staged {
    Staged(Gpu& gpu, Stream& stream) : work(gpu, stream) {}

    Work work;
    std::span<const std::byte> bytes;
    bool on_device = false;
    std::optional<bool> packed;  // Unset until the GPU is done; false if it failed.
  };

  static constexpr std::size_t kMostAhead = 4;  // Chunks for one peer.

  static Result<std::unique_ptr<DeviceChunks>> create(const LocalCache& cache);

  // With `on_device`, the chunk isn't brought to the host.
  std::shared_ptr<const Staged> pack(const protocol::Chunk& chunk, bool on_device, Done done);
  // `bytes` is not used after the call, which waits for the oldest insert if too many are running.
  void unpack(const protocol::Chunk& chunk, const ChunkHeader& header,
              std::span<const std::byte> bytes, Done done);

  // Ends those that the GPU has finished, or with `wait` all.
  void retire(bool wait = false);
  [[nodiscard]] bool busy() const { return !flights_.empty(); }
  // Between polls. The engine's own kernels may keep ours waiting for long.
  void pause() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Flight {
    std::shared_ptr<Staged> staged;
    Done done;
    std::optional<Checksum> expected{};  // Of an insert.
  };

  explicit DeviceChunks(const LocalCache& cache) : cache_(cache) {}

  Flight begin(Done done);
  // Uploads the staged header, and for an insert its payload. The GPU fills in the payload's sum.
  Result<> queue(Direction direction, const protocol::Chunk& chunk, ChunkHeader header,
                 std::span<const std::byte> payload, Staged& staged);
  void launch(Flight flight, const Result<>& queued);
  static void end(const Flight& flight, const Result<>& outcome);

  const LocalCache& cache_;
  std::vector<std::unique_ptr<Stream>> streams_;
  std::size_t turn_ = 0;
  std::list<Flight> flights_;
  Clock::time_point moved_at_;
};

}  // namespace kvlane
