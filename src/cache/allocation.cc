#include "cache/allocation.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "core/fork.h"
#include "core/numbers.h"
#include "device/gpu.h"
#include "kvlane/allocation.h"

namespace kvlane {
namespace {

using Allocations = std::map<std::intptr_t, std::weak_ptr<const Allocated>>;  // By their starts.

// Never destroyed, since another thread may still allocate while the program exits.
Allocations& allocations() {
  static auto& all = *new Allocations;
  return all;
}

Result<Allocated> allocate_on_host(std::size_t bytes) {
  KVLANE_ASSIGN(SharedBuffer memory, SharedBuffer::allocate(bytes));
  KVLANE_TRY(memory.commit());
  return Allocated{.bytes = memory.bytes(), .host = std::move(memory)};
}

// CUDA packs smaller allocations into blocks of 2 MiB, and a peer would map the whole block.
Result<Allocated> allocate_on(Gpu& gpu, std::int64_t bytes) {
  const std::int64_t whole = round_up(bytes, 2 << 20);
  KVLANE_ASSIGN(const auto memory, gpu.allocate(MemoryKind::device, whole));
  KVLANE_ASSIGN(const auto stream, gpu.make_stream());
  KVLANE_TRY(stream->zero(memory.get(), whole));
  KVLANE_TRY(stream->finish());
  return Allocated{.bytes = {memory.get(), static_cast<std::size_t>(bytes)}, .device = memory};
}

}  // namespace

Result<Allocation> allocate(const std::vector<std::int64_t>& shape, DType dtype, Device device) {
  std::byte anywhere{};
  KVLANE_ASSIGN(const View view, View::of({&anywhere, dtype, {}, shape}));
  if (view.empty()) return invalid("the shape {} has no element", view.shape());
  const auto [begin, end] = view.extent();
  KVLANE_ASSIGN(Gpu* const gpu, Gpu::open(device));
  KVLANE_ASSIGN(Allocated memory,
                gpu == nullptr ? allocate_on_host(end - begin) : allocate_on(*gpu, end - begin));
  auto owner = std::make_shared<const Allocated>(std::move(memory));
  std::byte* data = owner->bytes.data();

  const auto lock = lock_process_tables();
  Allocations& by_start = allocations();
  std::erase_if(by_start, [](const auto& entry) { return entry.second.expired(); });
  by_start[reinterpret_cast<std::intptr_t>(data)] = owner;
  return Allocation{{data, dtype, device, shape}, std::move(owner)};
}

std::shared_ptr<const Allocated> find_allocation(const Extent& extent) {
  std::shared_ptr<const Allocated> nearest;  // It may be the last owner, and outlives the lock.
  const auto lock = lock_process_tables();
  const Allocations& by_start = allocations();
  auto found = by_start.upper_bound(extent.begin);
  if (found == by_start.begin()) return nullptr;
  nearest = (--found)->second.lock();
  return nearest && extent.end - found->first <= std::ssize(nearest->bytes) ? nearest : nullptr;
}

}  // namespace kvlane
