#include "device/gpu.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "device/cuda.h"

namespace kvlane {
namespace {

constexpr std::size_t kLeastScratchBytes = 64 << 10;
constexpr std::ptrdiff_t kMostQueued = 256;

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

Result<std::unique_ptr<Visit>> Gpu::visit(Gpu* gpu) {
  if (gpu == nullptr) return nullptr;
  return gpu->begin_visit();
}

std::vector<std::string> Gpu::describe_all() {
  auto lines = describe_cuda();
  return lines ? *lines : std::vector{"cuda: none; " + lines.error().message};
}

Result<std::string> Gpu::pci_address(int index) { return cuda_pci_address(index); }

Result<> Gpu::check_holds(const View& view) {
  KVLANE_ASSIGN(const bool held, holds(MemoryKind::device, view.extent()));
  if (held || view.empty()) return {};
  return invalid("the array is said to be on {}, but not all of it is in that GPU's memory",
                 name(device()));
}

Result<bool> Gpu::holds_all(MemoryKind memory, std::span<const View> views) {
  std::vector<Extent> extents(views.size());
  std::ranges::transform(views, extents.begin(), &View::extent);
  std::ranges::sort(extents, {}, &Extent::begin);
  for (std::intptr_t known = 0; const auto& [begin, end] : extents) {
    KVLANE_ASSIGN(const bool held, holds(memory, {std::max(begin, known), end}));
    if (!held) return false;
    known = std::max(known, end);
  }
  return true;
}

Result<Scratch> Gpu::take_scratch(std::size_t bytes, bool may_wait) {
  bytes = std::bit_ceil(std::max(bytes, kLeastScratchBytes));
  std::unique_lock lock(mutex_);
  const auto [first, end] = spare_.equal_range(bytes);
  for (auto next = first; next != end; ++next) {
    if (!next->second.second) return spare_.extract(next).mapped().first;
  }
  for (auto next = first; next != end; ++next) {
    KVLANE_ASSIGN(const bool idle, next->second.second->done());
    if (idle) return spare_.extract(next).mapped().first;
  }
  if (may_wait && std::distance(first, end) >= kMostQueued) {
    const auto [scratch, idle_after] = spare_.extract(first).mapped();
    lock.unlock();
    KVLANE_TRY(idle_after->wait());
    return scratch;
  }
  lock.unlock();
  KVLANE_ASSIGN(const auto device, allocate(MemoryKind::device, bytes));
  KVLANE_ASSIGN(const auto host, allocate(MemoryKind::pinned, bytes));
  lock.lock();
  allocations_.insert(allocations_.end(), {host, device});
  return Scratch{host.get(), device.get(), bytes};
}

void Gpu::give_back(const Scratch& scratch, SharedEvent idle_after) {
  const std::scoped_lock lock(mutex_);
  spare_.emplace(scratch.bytes, std::pair(scratch, std::move(idle_after)));
}

}  // namespace kvlane
