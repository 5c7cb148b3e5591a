#include "agent/channel/parcel_copier.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/thread.h"
#include "core/thread_pool.h"
#include "device/work.h"

namespace kvlane {
namespace {

using transport::Memory;

// A chunk, and the agent's GPU if that reaches it.
struct ChunkPlace {
  std::span<std::byte> bytes;
  bool on_host;
  Gpu* gpu;
};

// A chunk that the parcel's own processor can't reach takes a detour through pinned memory.
Result<Checksum> move_parcel(const Parcel& parcel, bool fills, std::int64_t offset,
                             ChunkPlace chunk, std::uint64_t seed) {
  if (parcel.gpu() == nullptr ? chunk.on_host : parcel.gpu() == chunk.gpu)
    return parcel.move(offset, chunk.bytes, seed);
  Gpu& gpu = *(parcel.gpu() != nullptr ? parcel.gpu() : chunk.gpu);
  KVLANE_ASSIGN(const Scratch scratch, gpu.take_scratch(chunk.bytes.size(), /*may_wait=*/false));
  const std::span near(scratch.host, chunk.bytes.size());
  const auto cross = [&]() -> Result<> {
    if (!chunk.on_host)
      return fills ? upload(*chunk.gpu, near, chunk.bytes.data())
                   : download(*chunk.gpu, chunk.bytes.data(), near);
    std::ranges::copy(fills ? near : chunk.bytes, fills ? chunk.bytes.data() : near.data());
    return {};
  };
  const auto detour = [&]() -> Result<Checksum> {
    if (!fills) KVLANE_TRY(cross());
    KVLANE_ASSIGN(const Checksum sum, parcel.move(offset, near, seed));
    if (fills) KVLANE_TRY(cross());
    return sum;
  };
  Result<Checksum> sum = detour();
  gpu.give_back(scratch, nullptr);
  return sum;
}

class ParcelCopier final : public Copier {
 public:
  ParcelCopier(std::shared_ptr<Copier> of_cache, Gpu* gpu, Packers& packers, transport::Loop& lane)
      : of_cache_(std::move(of_cache)), gpu_(gpu), packers_(packers), lane_(lane) {}

  void start(const Copy& copy, Done done) override {
    const protocol::Permit& permit = *copy.permit;
    if (!permit.parcel) return of_cache_->start(copy, std::move(done));
    const bool fills = permit.kind == protocol::Permit::Kind::gather;
    const ChunkPlace chunk{copy.chunk,
                           copy.memory != Memory::device && copy.memory != Memory::peer_device,
                           copy.memory == Memory::host ? nullptr : gpu_};
    const auto move = [&permit, fills, chunk, seed = copy.seed] {
      return move_parcel(*permit.parcel, fills, permit.range.offset, chunk, seed);
    };
    // Such a chunk may be the library's own, and gone after the call. It is only copied anyway.
    if (!fills && gpu_ == nullptr) return done(move());
    const auto posted = packers_.post(
        [move, done, &lane = lane_] { lane.post([done, sum = move()] { done(sum); }); });
    if (!posted) done(posted.error());
  }

 private:
  std::shared_ptr<Copier> of_cache_;
  Gpu* gpu_;
  Packers& packers_;
  transport::Loop& lane_;
};

}  // namespace

Packers::~Packers() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

Result<> Packers::post(std::function<void()> task) {
  std::unique_lock lock(mutex_);
  if (idle_ <= tasks_.size() && std::ssize(threads_) < default_threads()) {
    auto thread = start_thread("kvlane-packer", [this] { run(); });
    if (!thread && threads_.empty()) return thread.error();
    if (thread) threads_.push_back(std::move(*thread));
  }
  tasks_.push_back(std::move(task));
  lock.unlock();
  changed_.notify_one();
  return {};
}

void Packers::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    ++idle_;
    changed_.wait(lock, [&] { return stopping_ || !tasks_.empty(); });
    --idle_;
    if (tasks_.empty()) return;
    const auto task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    lock.lock();
  }
}

std::shared_ptr<Copier> add_parcels(std::shared_ptr<Copier> of_cache, Gpu* gpu, Packers& packers,
                                    transport::Loop& lane) {
  return std::make_shared<ParcelCopier>(std::move(of_cache), gpu, packers, lane);
}

}  // namespace kvlane
