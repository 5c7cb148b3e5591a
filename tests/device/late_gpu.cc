#include "tests/device/late_gpu.h"

#include <sys/mman.h>

#include <cstring>
#include <deque>
#include <set>
#include <thread>

#include "core/error.h"
#include "core/numbers.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, bytes)
#endif

namespace kvlane::test {
namespace {

constexpr std::size_t kArenaBytes = std::size_t{8} << 30;
constexpr int kGarbage = 0xEE;

// An operation returns false while it can't run.
struct Queue : std::enable_shared_from_this<Queue> {
  bool run_to(std::uint64_t position) {
    for (; ran < position; ++ran, operations.pop_front()) {
      if (!operations.front()()) return false;
    }
    return true;
  }
  [[nodiscard]] std::uint64_t end() const { return ran + operations.size(); }

  std::deque<std::function<bool()>> operations;
  std::uint64_t ran = 0;
};

}  // namespace

struct LateGpu::State {
  // The only time at which the memory can be touched.
  template <class Body>
  auto inside(Body body) {
    KVLANE_ASSERT(mprotect(arena, used, PROT_READ | PROT_WRITE) == 0);
    auto result = body();
    KVLANE_ASSERT(mprotect(arena, used, PROT_NONE) == 0);
    return result;
  }

  [[nodiscard]] bool holds(Memory memory, Extent extent) const {
    const auto next = allocations.upper_bound(extent.begin);
    return next != allocations.begin() && std::prev(next)->second.first == memory &&
           extent.end <= std::prev(next)->second.second;
  }
  void check_reachable(const std::byte* data, std::size_t bytes) const {
    const Extent extent = Extent::of(data, static_cast<std::int64_t>(bytes));
    KVLANE_ASSERT(holds(Memory::device, extent) || holds(Memory::pinned, extent));
  }

  std::mutex mutex;
  std::byte* arena = static_cast<std::byte*>(
      mmap(nullptr, kArenaBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  std::size_t used = 0;
  std::map<std::intptr_t, std::pair<Memory, std::intptr_t>> allocations;
  std::shared_ptr<Queue> default_queue = std::make_shared<Queue>();
  std::set<std::shared_ptr<Queue>> used_queues;
  std::int64_t calls_left = -1;
  std::int64_t launches = 0;
  bool frozen = false;
};

namespace {

using State = LateGpu::State;

struct LateEvent final : Event {
  LateEvent(State& owner, std::shared_ptr<Queue> of)
      : state(owner), queue(std::move(of)), position(queue->end()) {}

  Result<bool> done() override {
    const std::scoped_lock lock(state.mutex);
    if (queue->ran >= position) return true;
    return ++asked > 3 && !state.frozen && state.inside([&] { return queue->run_to(position); });
  }
  Result<> wait() override {
    while (!*done()) std::this_thread::yield();
    return {};
  }
  void* handle() override { return this; }

  State& state;
  std::shared_ptr<Queue> queue;
  std::uint64_t position;
  std::int64_t asked = 0;
};

template <class Kernel>
void run_grid(const State& state, const Kernel& kernel, std::uint32_t blocks) {
  if constexpr (std::is_base_of_v<cuda::Jobs, Kernel>) {
    for (const cuda::Job& job : std::span(kernel.jobs, kernel.count)) {
      for (const cuda::Side* side : {&job.src, &job.dst})
        state.check_reachable(side->locate<1>({0})[0], 1);
    }
  }
  // Backwards, because a GPU promises no order.
  for (std::uint32_t block = blocks; block-- > 0;) {
    for (std::uint32_t index = cuda::kThreads; index-- > 0;) kernel({index, block, blocks});
  }
}

struct LateStream final : Stream {
  LateStream(State& owner, std::shared_ptr<Queue> of) : state(owner), queue(std::move(of)) {}

  void add(std::function<bool()> operation) {
    queue->operations.push_back(std::move(operation));
    state.used_queues.insert(queue);
  }
  Result<> may_fail(const std::function<void()>& operation, int launches = 0) {
    const std::scoped_lock lock(state.mutex);
    if (state.calls_left-- == 0) return Error{ErrorKind::io, "a planted fault"};
    state.launches += launches;
    add([operation] { return operation(), true; });
    return {};
  }

  Result<> copy(std::byte* dst, const std::byte* src, std::size_t bytes) override {
    return may_fail([&owner = state, dst, src, bytes] {
      owner.check_reachable(src, bytes);
      owner.check_reachable(dst, bytes);
      std::memcpy(dst, src, bytes);
    });
  }
  Result<> zero(std::byte* dst, std::size_t bytes) override {
    return may_fail([=] { std::memset(dst, 0, bytes); });
  }
  Result<> launch(const cuda::Kernel& kernel, std::uint32_t blocks) override {
    return may_fail(
        [&owner = state, kernel, blocks] {
          std::visit([&](const auto& k) { run_grid(owner, k, blocks); }, kernel);
        },
        1);
  }
  Result<> wait_for(void* event) override {
    const std::scoped_lock lock(state.mutex);
    const auto& point = *static_cast<LateEvent*>(event);
    add([other = point.queue, position = point.position] { return other->run_to(position); });
    return {};
  }
  Result<SharedEvent> record() override {
    const std::scoped_lock lock(state.mutex);
    if (state.calls_left-- == 0) return Error{ErrorKind::io, "a planted fault"};
    return std::make_shared<LateEvent>(state, queue);
  }
  Result<> finish() override {
    std::unique_lock lock(state.mutex);
    LateEvent end(state, queue);
    lock.unlock();
    return end.wait();
  }
  void* handle() override { return queue.get(); }

  State& state;
  std::shared_ptr<Queue> queue;
};

}  // namespace

LateGpu::LateGpu(int index) : Gpu(index), state_(std::make_shared<State>()) {}

// Under ASan, the gap after each allocation is poisoned.
Result<std::shared_ptr<std::byte>> LateGpu::allocate(Memory memory, std::size_t bytes) {
  const std::scoped_lock lock(state_->mutex);
  constexpr std::align_val_t kAlignment{256};
  std::byte* data = state_->arena + state_->used;
  if (memory == Memory::pinned) {
    data = static_cast<std::byte*>(std::memset(operator new(bytes, kAlignment), kGarbage, bytes));
  } else {
    const std::size_t padded = round_up(static_cast<std::int64_t>(bytes), 4096) + 4096;
    if (padded > kArenaBytes - state_->used) return Error{ErrorKind::exhausted, "out of memory"};
    state_->used += padded;
    state_->inside([&] { return std::memset(data, kGarbage, bytes); });
    ASAN_POISON_MEMORY_REGION(data + bytes, padded - bytes);
  }
  const Extent extent = Extent::of(data, static_cast<std::int64_t>(bytes));
  state_->allocations[extent.begin] = {memory, extent.end};
  return std::shared_ptr<std::byte>(data, [=, state = state_](std::byte* owned) {
    const std::scoped_lock held(state->mutex);
    state->allocations.erase(extent.begin);
    if (memory == Memory::pinned) return operator delete(owned, kAlignment);
    madvise(owned, bytes, MADV_DONTNEED);
    ASAN_POISON_MEMORY_REGION(owned, bytes);
  });
}

Result<bool> LateGpu::holds(Memory memory, Extent extent) {
  const std::scoped_lock lock(state_->mutex);
  return state_->holds(memory, extent);
}

Result<std::unique_ptr<Stream>> LateGpu::make_stream() {
  return std::make_unique<LateStream>(*state_, std::make_shared<Queue>());
}

Result<std::unique_ptr<Stream>> LateGpu::borrow_stream(void* handle) {
  return std::make_unique<LateStream>(
      *state_,
      handle == nullptr ? state_->default_queue : static_cast<Queue*>(handle)->shared_from_this());
}

void LateGpu::hold(Stream& stream, std::shared_ptr<std::atomic<bool>> released) {
  const std::scoped_lock lock(state_->mutex);
  static_cast<LateStream&>(stream).add(
      [released = std::move(released)] { return released->load(); });
}

void LateGpu::finish_all() {
  const std::scoped_lock lock(state_->mutex);
  state_->inside([&] {
    return std::erase_if(state_->used_queues,
                         [](const auto& queue) { return queue->run_to(queue->end()); });
  });
}

void LateGpu::fail_after(std::int64_t calls) {
  const std::scoped_lock lock(state_->mutex);
  state_->calls_left = calls;
}

void LateGpu::freeze(bool frozen) {
  const std::scoped_lock lock(state_->mutex);
  state_->frozen = frozen;
}

std::int64_t LateGpu::launches() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->launches;
}

}  // namespace kvlane::test
