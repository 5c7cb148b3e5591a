#include "weights/storage.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/numbers.h"
#include "kernels/walk.h"

namespace kvlane::weights {
namespace {

constexpr std::int64_t kAlignment = 256;  // As DLPack asks.

Result<std::byte*> check_borrowed(const TensorSpec& spec, const TensorView& tensor) {
  KVLANE_ASSIGN(const View view, View::of(tensor));
  // Not every library has FP8, so bytes may stand for it.
  const std::int64_t element = element_bytes(spec.dtype);
  const bool same_dtype = view.dtype == spec.dtype || (view.dtype == DType::uint8 && element == 1);
  if (!same_dtype || tensor.shape != spec.shape) {
    return invalid("it is {} {}, not {} {}", name(view.dtype), view.shape(), name(spec.dtype),
                   format_shape(spec.shape));
  }
  KVLANE_TRY(view.check_writable());
  if (Tile::of(view.axes, element).depth != 0) return invalid("it is not dense and row-major");
  if (view.extent().begin % element != 0) return invalid("it is not aligned to its elements");
  return view.data;
}

}  // namespace

Result<Storage> Storage::allocate(const Blueprint& blueprint, const Allocate& callers) {
  Storage storage;
  KVLANE_TRY(callers ? storage.borrow(blueprint.tensors, callers)
                     : storage.allocate_own(blueprint.tensors));
  for (const auto& layer : blueprint.kv_scales) {
    for (const TensorId id : layer)
      std::fill_n(storage.floats(id), blueprint.tensors[id].shape[0], 1.0F);
  }
  return storage;
}

Result<> Storage::allocate_own(const std::vector<TensorSpec>& specs) {
  std::int64_t bytes = 0;
  for (const TensorSpec& spec : specs) bytes += round_up(spec.bytes(), kAlignment);
  KVLANE_ASSIGN(own_, HostBuffer::allocate(bytes));
  std::byte* next = own_->bytes().data();
  for (const TensorSpec& spec : specs) {
    data_.push_back(next);
    next += round_up(spec.bytes(), kAlignment);
  }
  return {};
}

Result<> Storage::borrow(const std::vector<TensorSpec>& specs, const Allocate& callers) {
  std::vector<std::pair<Extent, const TensorSpec*>> extents;
  for (const TensorSpec& spec : specs) {
    const std::string what = fmt::format("the memory that allocate gave for {}", spec.name);
    KVLANE_ASSIGN(const TensorView tensor, callers(spec.name, spec.dtype, spec.shape));
    KVLANE_ASSIGN(data_.emplace_back(), within(what, check_borrowed(spec, tensor)));
    extents.emplace_back(Extent::of(data_.back(), spec.bytes()), &spec);
  }
  std::ranges::sort(extents, {}, [](const auto& entry) { return entry.first.begin; });
  for (std::size_t i = 1; i < extents.size(); ++i) {
    if (extents[i].first.begin >= extents[i - 1].first.end) continue;
    return invalid("the memory that allocate gave for {} overlaps that for {}",
                   extents[i].second->name, extents[i - 1].second->name);
  }
  for (TensorId id = 0; id < specs.size(); ++id) {
    if (specs[id].padded) std::memset(data_[id], 0, specs[id].bytes());
  }
  return {};
}

}  // namespace kvlane::weights
