#include "weights/store/storage.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/numbers.h"
#include "device/work.h"
#include "memory/host_buffer.h"

namespace kvlane::weights {
namespace {

constexpr std::int64_t kAlignment = 256;  // As DLPack asks.

Result<View> check_borrowed(const TensorSpec& spec, const TensorView& tensor) {
  KVLANE_ASSIGN(View view, View::of(tensor));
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
  return view;
}

}  // namespace

Result<Storage> Storage::allocate(const Blueprint& blueprint, const ShardOptions& options) {
  Storage storage;
  KVLANE_ASSIGN(storage.gpu_, Gpu::open(options.device.value_or(Device{})));
  KVLANE_TRY(options.allocate ? storage.borrow(blueprint.tensors, options)
                              : storage.allocate_own(blueprint.tensors));
  for (const auto& [layer, ids] : blueprint.kv_scales) {
    for (const TensorId id : ids) {
      KVLANE_TRY(storage.fetch(id));
      std::fill_n(storage.floats(id), blueprint.tensors[id].shape[0], 1.0F);
    }
  }
  KVLANE_TRY(storage.put_back_all());
  return storage;
}

Device Storage::device() const { return gpu_ == nullptr ? Device{} : gpu_->device(); }

std::byte* Storage::data(TensorId tensor) const {
  const auto fetched = fetched_.find(tensor);
  return fetched == fetched_.end() ? tensors_[tensor].data()
                                   : const_cast<std::byte*>(fetched->second.data());
}

Result<> Storage::fetch(TensorId tensor) {
  if (gpu_ == nullptr || fetched_.contains(tensor)) return {};
  std::vector<std::byte> copy(tensors_[tensor].size());
  KVLANE_TRY(download(*gpu_, tensors_[tensor].data(), copy));
  fetched_[tensor] = std::move(copy);
  return {};
}

Result<> Storage::put_back(TensorId tensor) {
  const auto fetched = fetched_.extract(tensor);
  return fetched ? upload(*gpu_, fetched.mapped(), tensors_[tensor].data()) : Result<>();
}

Result<> Storage::put_back_all() {
  while (!fetched_.empty()) KVLANE_TRY(put_back(fetched_.begin()->first));
  return {};
}

Result<> Storage::zero(std::span<const std::span<std::byte>> tensors) const {
  if (gpu_ == nullptr) {
    for (const auto tensor : tensors) std::ranges::fill(tensor, std::byte{0});
    return {};
  }
  KVLANE_ASSIGN(const auto stream, gpu_->make_stream());
  Work work(*gpu_, *stream);
  for (const auto tensor : tensors) KVLANE_TRY(work.zero(tensor.data(), tensor.size()));
  return work.wait();
}

Result<> Storage::allocate_own(const std::vector<TensorSpec>& specs) {
  std::size_t bytes = 0;
  for (const TensorSpec& spec : specs) bytes += round_up(spec.bytes(), kAlignment);
  std::byte* next = nullptr;
  if (gpu_ == nullptr) {
    KVLANE_ASSIGN(HostBuffer buffer, HostBuffer::allocate(bytes));
    next = buffer.bytes().data();
    own_ = std::make_shared<HostBuffer>(std::move(buffer));
  } else {
    KVLANE_ASSIGN(own_, gpu_->allocate(MemoryKind::device, bytes));
    next = static_cast<std::byte*>(own_.get());
    KVLANE_TRY(zero(std::array{std::span(next, bytes)}));
  }
  for (const TensorSpec& spec : specs) {
    tensors_.emplace_back(next, spec.bytes());
    next += round_up(spec.bytes(), kAlignment);
  }
  return {};
}

Result<> Storage::borrow(const std::vector<TensorSpec>& specs, const ShardOptions& options) {
  std::vector<std::pair<Extent, const TensorSpec*>> extents;
  std::vector<std::span<std::byte>> padded;
  std::optional<Device> place = options.device;
  for (const TensorSpec& spec : specs) {
    const std::string what = fmt::format("the memory that allocate gave for {}", spec.name);
    KVLANE_ASSIGN(const TensorView tensor, options.allocate(spec.name, spec.dtype, spec.shape));
    KVLANE_ASSIGN(const View view, within(what, check_borrowed(spec, tensor)));
    if (place.value_or(view.device) != view.device)
      return invalid("{} is on {}, but the shard is on {}", what, name(view.device), name(*place));
    place = view.device;
    KVLANE_ASSIGN(gpu_, within(what, Gpu::open(view.device)));
    if (gpu_ != nullptr) KVLANE_TRY(within(what, gpu_->check_holds(view)));
    tensors_.emplace_back(view.data, spec.bytes());
    extents.emplace_back(Extent::of(view.data, spec.bytes()), &spec);
    if (spec.padded) padded.push_back(tensors_.back());
  }
  std::ranges::sort(extents, {}, [](const auto& entry) { return entry.first.begin; });
  for (std::size_t i = 1; i < extents.size(); ++i) {
    if (extents[i].first.begin >= extents[i - 1].first.end) continue;
    return invalid("the memory that allocate gave for {} overlaps that for {}",
                   extents[i].second->name, extents[i - 1].second->name);
  }
  return zero(padded);
}

}  // namespace kvlane::weights
