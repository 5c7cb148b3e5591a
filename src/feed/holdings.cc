#include "feed/holdings.h"

#include <tuple>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "feed/answer.h"
#include "weights/plan/names.h"

namespace kvlane::feed {
namespace {

Result<Entry> describe(const std::string& name, const Slice& slice) {
  KVLANE_TRY(check_label("a tensor's name", name));
  const Shape& own = slice.array.shape;
  Entry entry{.name = weights::without_wrappers(name),
              .dtype = slice.array.dtype,
              .shape = slice.shape.empty() ? own : slice.shape,
              .box = whole(own)};
  const Shape offset = slice.offset.empty() ? Shape(own.size()) : slice.offset;
  bool fits = entry.shape.size() == own.size() && offset.size() == own.size();
  for (std::size_t axis = 0; fits && axis < own.size(); ++axis) {
    entry.box[axis].first = offset[axis];
    fits = entry.shape[axis] >= own[axis] && offset[axis] >= 0 &&
           (own[axis] == 0 || offset[axis] <= entry.shape[axis] - own[axis]);
  }
  if (fits && is_measurable(entry.shape)) return entry;
  return invalid("{}: an array of shape {} at offset {} is no slice of a tensor of shape {}",
                 quote(name), weights::format_shape(own), weights::format_shape(offset),
                 weights::format_shape(entry.shape));
}

Result<Array> find_previous(const std::map<std::string, Slice>& tensors, const std::string& name,
                            const Slice& slice) {
  const auto form = [](const Slice& of) {
    return std::tie(of.array.dtype, of.array.device, of.array.shape, of.shape, of.offset);
  };
  const auto found = tensors.find(name);
  if (found != tensors.end() && form(found->second) == form(slice))
    return Array::of(name, found->second.array);
  return invalid(
      "{}: the previous version must have the same slice, in the same dtype and on the same device",
      quote(name));
}

}  // namespace

Result<std::shared_ptr<Holdings>> Holdings::of(const std::map<std::string, Slice>& tensors,
                                               const std::optional<PreviousWeights>& previous) {
  if (previous) KVLANE_TRY(check_label("the previous version", previous->version));
  auto holdings = std::make_shared<Holdings>(
      Preface{.previous = previous ? std::optional(previous->version) : std::nullopt});
  std::map<std::string, std::string_view> given;  // By the name without wrappers.
  for (const auto& [name, slice] : tensors) {
    KVLANE_ASSIGN(Array array, Array::of(name, slice.array));
    KVLANE_ASSIGN(const Entry entry, describe(name, slice));
    // A reader would take the two for replicas, and mix their values.
    if (const auto [earlier, is_new] = given.emplace(entry.name, name); !is_new) {
      return invalid("{} and {} name the same tensor; offer only one of them",
                     quote(earlier->second), quote(name));
    }
    KVLANE_TRY(holdings->add(entry, std::move(array)));
    if (!previous) continue;
    KVLANE_ASSIGN(holdings->slices_.back().previous, find_previous(previous->tensors, name, slice));
  }
  return holdings;
}

Result<> Holdings::add(const Entry& entry, Array array,
                       const std::optional<weights::StoredMember>& member) {
  if (Gpu* gpu = array.gpu(); gpu != nullptr && volume(entry.box) != 0) {
    if (gpu_ != nullptr && gpu_ != gpu) {
      return invalid("{} is on {}, and an earlier tensor on {}; make an offer for each GPU",
                     quote(entry.name), name(gpu->device()), name(gpu_->device()));
    }
    gpu_ = gpu;
  }
  entry.write(*catalog_);
  slices_.push_back({shape_of(entry.box), std::move(array), member});
  if (catalog_bytes() <= kMaxCatalogBytes) return {};
  return fail(ErrorKind::exhausted, "the list of the offer's tensors is over the limit of {}",
              format_bytes(kMaxCatalogBytes));
}

std::int64_t Holdings::catalog_bytes() const {
  return static_cast<std::int64_t>(std::span(*catalog_).size_bytes());
}

Result<SharedParcel> Holdings::answer(const Question& question) const {
  if (question.empty()) return parcel_of_words(Direction::gather, catalog_);
  auto parcel = std::make_shared<Answer>(shared_from_this());
  for (WordReader words(question); words.has_more();) {
    const std::int64_t index = words.number(0, std::ssize(slices_) - 1);
    Cut cut;
    if (words.ok()) {
      const Held& held = slices_[index];
      cut = Cut::read(words, held.shape, held.array.dtype());
      words.require(cut.kind != Cut::Kind::stored || held.member);
      words.require(!cut.compares() || held.previous);
      words.require(!cut.transposed || !held.array.is_marlin());
      words.require(!cut.transposed || cut.kind != Cut::Kind::stored);
    }
    if (!words.ok()) return fail(ErrorKind::corrupt, "the fetch asks for a cut that isn't valid");
    cut.slice = index;
    parcel->append(std::move(cut));
  }
  return parcel;
}

}  // namespace kvlane::feed
