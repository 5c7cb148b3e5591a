#include "device/gpu.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "device/cuda.h"

namespace kvlane {
namespace {

constexpr std::size_t kLeastStagingBytes = 64 << 10;

struct Registry {
  // Never destroyed: at exit, the driver may have gone first.
  static Registry& get() {
    static auto* const registry = new Registry;
    return *registry;
  }

  std::mutex mutex;
  std::map<int, Gpu*> gpus;
};

}  // namespace

Result<Gpu*> Gpu::open(Device device) {
  if (device.kind == DeviceKind::cpu) return nullptr;
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  if (!registry.gpus.contains(device.index)) {
    KVLANE_ASSIGN(auto gpu,
                  within(fmt::format("can't use {}", name(device)), open_cuda(device.index)));
    registry.gpus[device.index] = gpu.release();
  }
  return registry.gpus[device.index];
}

void Gpu::install(Gpu& gpu) {
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  registry.gpus[gpu.index_] = &gpu;
}

std::vector<std::string> Gpu::describe_all() {
  auto lines = describe_cuda();
  return lines ? *lines : std::vector{"cuda: none; " + lines.error().message};
}

Result<> Gpu::check_holds(const View& view) {
  if (view.empty() || holds(Memory::device, view.extent())) return {};
  return invalid("the array is said to be on {}, but not all of it is in that GPU's memory",
                 name(device()));
}

Result<SharedEvent> Gpu::mark(const After& after) {
  KVLANE_ASSIGN(const auto stream,
                after.event != nullptr ? make_stream() : borrow_stream(after.stream));
  if (after.event != nullptr) KVLANE_TRY(stream->wait_for(after.event));
  return stream->record();
}

Result<Staging> Gpu::take_staging(std::size_t bytes) {
  bytes = std::bit_ceil(std::max(bytes, kLeastStagingBytes));
  std::unique_lock lock(mutex_);
  for (auto [next, end] = spare_.equal_range(bytes); next != end; ++next) {
    const auto& [staging, idle_after] = next->second;
    KVLANE_ASSIGN(const bool idle, idle_after ? idle_after->done() : true);
    if (idle) return spare_.extract(next).mapped().first;
  }
  lock.unlock();
  KVLANE_ASSIGN(const auto device, allocate(Memory::device, bytes));
  KVLANE_ASSIGN(const auto host, allocate(Memory::pinned, bytes));
  lock.lock();
  allocations_.insert(allocations_.end(), {host, device});
  return Staging{host.get(), device.get(), bytes};
}

void Gpu::give_back(const Staging& staging, SharedEvent idle_after) {
  const std::scoped_lock lock(mutex_);
  spare_.emplace(staging.bytes, std::pair(staging, std::move(idle_after)));
}

}  // namespace kvlane
