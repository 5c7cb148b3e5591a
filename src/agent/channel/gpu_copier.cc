// A copy is one launch: the lane uploads its table and launches it, and a thread of the copier's
// own sleeps until it has run. So a copy costs four calls of the driver, however long it waits.
#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "agent/channel/copier.h"
#include "core/error.h"
#include "core/thread.h"
#include "device/gpu.h"
#include "kernels/cuda/moves.h"

namespace kvlane {
namespace {

Direction direction_of(const protocol::Permit& permit) {
  return permit.kind == protocol::Permit::Kind::gather ? Direction::gather : Direction::scatter;
}

constexpr std::size_t kBerths = 8;
// In one stream, each launch would wait for another of the engine's kernels to end.
constexpr std::size_t kStreams = 4;

// Enough blocks to keep the way to that memory full, each with 16 KiB in flight. More would only
// wait, on multiprocessors that the engine could use.
std::uint32_t blocks_for(transport::Memory memory) {
  if (memory == transport::Memory::device) return 512;
  return memory == transport::Memory::peer_device ? 64 : 16;
}

// A berth's memory, on the host and on the GPU alike. The table follows it.
struct alignas(64) Front {
  cuda::Tally tally;
  Checksum result;  // The kernel writes the host's.
};
constexpr std::size_t kBerthBytes = 512 << 10;
constexpr std::size_t kTableBytes = kBerthBytes - sizeof(Front);

class GpuCopier final : public Copier {
 public:
  GpuCopier(const LocalCache& cache, transport::Loop& lane)
      : cache_(cache), gpu_(*cache.gpu), lane_(lane) {}
  GpuCopier(const GpuCopier&) = delete;
  GpuCopier& operator=(const GpuCopier&) = delete;
  ~GpuCopier() override {
    if (!waiter_.joinable()) return;
    hand_to_waiter(nullptr);
    waiter_.join();
  }

  Result<> open() {
    KVLANE_ASSIGN(on_host_, gpu_.allocate(MemoryKind::pinned, kBerths * kBerthBytes));
    KVLANE_ASSIGN(on_device_, gpu_.allocate(MemoryKind::device, kBerths * kBerthBytes));
    for (auto& stream : streams_) {
      KVLANE_ASSIGN(stream, gpu_.make_stream());
    }
    for (std::size_t i = 0; i < kBerths; ++i) {
      KVLANE_ASSIGN(SharedEvent event, gpu_.make_event());
      berths_[i] = {streams_[i % kStreams].get(), std::move(event),
                    on_host_.get() + i * kBerthBytes, on_device_.get() + i * kBerthBytes};
      free_.push_back(&berths_[i]);
    }
    KVLANE_ASSIGN(waiter_, start_thread("kvlane-gpu", [this] { wait_for_launches(); }));
    return {};
  }

  void start(const Copy& copy, Done done) override {
    if (is_flush(copy) && !gpu_.needs_flush()) return done(Checksum());
    waiting_.push_back({copy, std::move(done)});
    take_berths();
  }

 private:
  struct Task {
    Copy copy{};
    Done done{};
    std::int64_t moved_bytes = 0;  // It takes several launches if its table would be too long.
    Checksum sum{};
    bool lacks_sum = false;  // A launch couldn't take its part of the checksum.
  };

  // Room for one launch at a time.
  struct Berth {
    [[nodiscard]] Front& front() const { return *reinterpret_cast<Front*>(host); }

    Stream* stream = nullptr;
    SharedEvent event{};
    std::byte* host = nullptr;
    std::byte* device = nullptr;
    Task task{};
    Result<> outcome{};
  };

  static bool is_flush(const Copy& copy) {
    return copy.permit->kind == protocol::Permit::Kind::read && copy.source == nullptr;
  }

  void take_berths() {
    for (; !waiting_.empty() && !free_.empty(); waiting_.pop_front(), free_.pop_front()) {
      free_.front()->task = std::move(waiting_.front());
      launch(*free_.front());
    }
  }

  void launch(Berth& berth) {
    berth.outcome = is_flush(berth.task.copy) ? Result<>() : queue(berth);
    hand_to_waiter(&berth);
  }

  Result<> queue(Berth& berth) {
    Task& task = berth.task;
    const Copy& copy = task.copy;
    const cuda::Summing summing{copy.chunk.data(), copy.seed,
                                &reinterpret_cast<Front*>(berth.device)->tally,
                                &berth.front().result};
    berth.front() = {};
    if (task.moved_bytes == copy.permit->range.bytes) {
      task.sum = {};
      task.lacks_sum = false;
      return run(berth, cuda::Sum{summing, task.moved_bytes}, 0, blocks_for(copy.memory));
    }
    const cuda::Moves moves = next_moves(task);
    const Direction direction = direction_of(*copy.permit);
    const bool has_chunk = copy.source == nullptr;
    const bool sums = has_chunk && moves.can_sum(direction, copy.chunk.data());
    task.lacks_sum |= has_chunk && !sums;
    std::byte* host = berth.host + sizeof(Front);
    std::byte* device = berth.device + sizeof(Front);
    return run(berth,
               sums ? moves.write_table(host, device, direction, summing)
                    : moves.write_table(host, device),
               moves.table_bytes(), std::min(moves.slabs(), blocks_for(copy.memory)));
  }

  // As much of the rest as fits one table.
  cuda::Moves next_moves(Task& task) const {
    const Copy& copy = task.copy;
    const protocol::Permit& permit = *copy.permit;
    const Selection& payload = *permit.selection;
    const std::int64_t offset = permit.range.offset + task.moved_bytes;
    for (std::int64_t bytes = permit.range.bytes - task.moved_bytes;;
         bytes = payload.align(offset + (bytes / 2 & -64)) - offset) {
      KVLANE_ASSERT(bytes > 0);
      cuda::Moves moves;
      if (copy.source != nullptr) {
        payload.add_moves(*copy.source, *permit.source, cache_, {offset, bytes}, moves);
      } else {
        payload.add_moves(direction_of(permit), cache_, offset,
                          copy.chunk.subspan(task.moved_bytes, bytes), moves);
      }
      if (moves.table_bytes() > kTableBytes) continue;
      task.moved_bytes += bytes;
      return moves;
    }
  }

  static Result<> run(Berth& berth, const cuda::Kernel& kernel, std::size_t table_bytes,
                      std::uint32_t blocks) {
    KVLANE_TRY(berth.stream->copy(berth.device, berth.host, sizeof(Front) + table_bytes));
    KVLANE_TRY(berth.stream->launch(kernel, blocks));
    return berth.stream->record(*berth.event);
  }

  // Null ends the thread.
  void hand_to_waiter(Berth* berth) {
    {
      const std::scoped_lock lock(mutex_);
      launched_.push_back(berth);
    }
    changed_.notify_one();
  }

  // Oldest first. They share the GPU, so one that is done rarely waits long behind one that isn't.
  void wait_for_launches() {
    const auto visit = Gpu::visit(&gpu_);  // If it fails, so does each wait, which says why.
    while (true) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return !launched_.empty(); });
      Berth* berth = launched_.front();
      launched_.pop_front();
      lock.unlock();
      if (berth == nullptr) return;
      if (berth->outcome)
        berth->outcome =
            is_flush(berth->task.copy) ? gpu_.flush_card_writes() : berth->event->wait();
      if (!berth->outcome) std::ignore = berth->stream->finish();  // Some of it may be queued.
      lane_.post([this, berth] { land(*berth); });
    }
  }

  void land(Berth& berth) {
    Task& task = berth.task;
    if (berth.outcome && !is_flush(task.copy)) {
      task.sum.words += berth.front().result.words;
      task.sum.products += berth.front().result.products;
      if (task.moved_bytes != task.copy.permit->range.bytes || task.lacks_sum) return launch(berth);
    }
    const Result<Checksum> ended =
        berth.outcome ? Result<Checksum>(task.sum) : berth.outcome.error().within("the GPU failed");
    const Done done = std::move(task.done);
    free_.push_back(&berth);
    take_berths();
    done(ended);
  }

  const LocalCache& cache_;
  Gpu& gpu_;
  transport::Loop& lane_;
  std::shared_ptr<std::byte> on_host_;
  std::shared_ptr<std::byte> on_device_;
  std::array<std::unique_ptr<Stream>, kStreams> streams_;
  std::array<Berth, kBerths> berths_;
  std::deque<Berth*> free_;
  std::deque<Task> waiting_;

  std::mutex mutex_;  // For launched_, whose berths are the waiter's.
  std::condition_variable changed_;
  std::deque<Berth*> launched_;
  std::thread waiter_;
};

}  // namespace

Result<std::shared_ptr<Copier>> make_gpu_copier(const LocalCache& cache, transport::Loop& lane) {
  auto copier = std::make_shared<GpuCopier>(cache, lane);
  KVLANE_TRY(copier->open());
  return copier;
}

}  // namespace kvlane
