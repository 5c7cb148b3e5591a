// Arrays that peers can map, and the process's list of them. A cache is made of any views of those,
// perhaps by way of another library, so they are found again by their addresses.
#include "kvlane/allocation.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "core/fork.h"
#include "memory/shared_buffer.h"

namespace kvlane {
namespace {

using Allocations = std::map<std::intptr_t, std::weak_ptr<const SharedBuffer>>;  // By their starts.

// Never destroyed, since another thread may still allocate while the program exits.
Allocations& allocations() {
  static auto& all = *new Allocations;
  return all;
}

}  // namespace

Result<Allocation> allocate(const std::vector<std::int64_t>& shape, DType dtype) {
  std::byte anywhere{};
  KVLANE_ASSIGN(const View view, View::of({&anywhere, dtype, {}, shape}));
  if (view.empty()) return invalid("the shape {} has no element", view.shape());
  const auto [begin, end] = view.extent();
  KVLANE_ASSIGN(SharedBuffer memory, SharedBuffer::allocate(end - begin));
  KVLANE_TRY(memory.commit());
  auto owner = std::make_shared<const SharedBuffer>(std::move(memory));
  std::byte* data = owner->bytes().data();

  const auto lock = lock_process_tables();
  Allocations& by_start = allocations();
  std::erase_if(by_start, [](const auto& entry) { return entry.second.expired(); });
  by_start[reinterpret_cast<std::intptr_t>(data)] = owner;
  return Allocation{{data, dtype, {}, shape}, std::move(owner)};
}

std::shared_ptr<const SharedBuffer> find_allocation(const Extent& extent) {
  const auto lock = lock_process_tables();
  const Allocations& by_start = allocations();
  auto found = by_start.upper_bound(extent.begin);
  if (found == by_start.begin()) return nullptr;
  auto buffer = (--found)->second.lock();
  return buffer && extent.end - found->first <= std::ssize(buffer->bytes()) ? buffer : nullptr;
}

}  // namespace kvlane
