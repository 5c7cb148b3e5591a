#include "feed/catalog.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::feed {
namespace {

// Far above what any sharding leaves, since slices are taken in order.
constexpr std::size_t kMaxOpenBoxes = 4096;

std::string describe_form(DType dtype, const Shape& shape,
                          const std::optional<StoredScales>& scales) {
  return fmt::format("{} {}{}", name(dtype), weights::format_shape(shape),
                     scales ? " with " + scales->text() : "");
}

bool comes_before(const Tensor::Slice& a, const Tensor::Slice& b) {
  const auto key = [](Range range) { return std::pair(range.first, -range.count); };
  return std::ranges::lexicographical_compare(a.box, b.box, {}, key, key);
}

// Each distinct slice, in turn, takes what the earlier ones have left.
Result<> find_pieces(Tensor& tensor) {
  std::vector<Tensor::Slice>& slices = tensor.slices;
  std::ranges::stable_sort(slices, comes_before);
  std::vector<Box> open;
  if (weights::count_elements(tensor.shape) != 0) open.push_back(whole(tensor.shape));
  for (auto first = slices.begin(); first != slices.end();) {
    const auto end = std::upper_bound(first, slices.end(), *first, comes_before);
    std::vector<Box> rest;
    for (Box& box : open) {
      Box taken = overlap(box, first->box);
      if (volume(taken) == 0) {
        rest.push_back(std::move(box));
        continue;
      }
      add_rest(std::move(box), taken, rest);
      tensor.pieces.push_back({std::move(taken), {first - slices.begin(), end - first}});
    }
    open = std::move(rest);
    first = end;
    if (open.size() > kMaxOpenBoxes) {
      return fail(ErrorKind::exhausted, "the slices of {} leave over {} holes at once",
                  quote(tensor.name), kMaxOpenBoxes);
    }
  }
  if (open.empty()) return {};
  return fail(ErrorKind::mismatch,
              "no offer holds {} of {}, whose shape is {}; pass the ticket of every rank, and "
              "check the slices' offsets",
              format_box(open.front()), quote(tensor.name), weights::format_shape(tensor.shape));
}

}  // namespace

bool is_measurable(const Shape& shape) {
  double elements = 1;
  for (const std::int64_t length : shape)
    elements *= static_cast<double>(std::max<std::int64_t>(length, 1));
  return elements <= kMaxElements;
}

StoredScales StoredScales::of(const weights::Scheme& scheme) {
  return {scheme.granularity, scheme.has_blocks() ? scheme.block : weights::Block{1, 1}};
}

std::string StoredScales::text() const {
  std::string each = fmt::format("a scale per {}", weights::name_of(granularity));
  if (granularity < Granularity::block) return each;
  return fmt::format("{} of {}x{}", each, block.rows, block.columns);
}

Preface Preface::read(WordReader& words) {
  Preface preface{words.text()};
  if (words.flag()) preface.previous = words.text();
  return preface;
}

void Preface::write(Words& words) const {
  put_text(words, rounding);
  words.push_back(previous ? 1 : 0);
  if (previous) put_text(words, *previous);
}

Entry Entry::read(WordReader& words) {
  Entry entry{.name = words.text(), .dtype = words.one_up_to(DType::int32)};
  entry.shape.resize(words.number(0, kMaxRank));
  for (std::int64_t& length : entry.shape) length = words.number(0, kMaxElements);
  words.require(is_measurable(entry.shape));
  entry.box = words.flag() ? words.box_in(entry.shape) : Box{Range{}};
  if (words.flag()) {
    entry.scales = {words.one_up_to(Granularity::group),
                    {words.number(1, kMaxElements), words.number(1, kMaxElements)}};
    words.require(entry.dtype == DType::float8_e4m3fn && entry.shape.size() == 2);
  }
  return entry;
}

void Entry::write(Words& words) const {
  put_text(words, name);
  words.insert(words.end(), {static_cast<std::int64_t>(dtype), std::ssize(shape)});
  words.insert(words.end(), shape.begin(), shape.end());
  words.push_back(volume(box) != 0 ? 1 : 0);
  if (volume(box) != 0) put_box(words, box);
  words.push_back(scales ? 1 : 0);
  if (!scales) return;
  words.insert(words.end(), {static_cast<std::int64_t>(scales->granularity), scales->block.rows,
                             scales->block.columns});
}

Result<> Catalog::add(std::size_t holder, const Words& words) {
  WordReader reader(words);
  const Preface own = Preface::read(reader);
  if (holder == 0) preface_ = own;
  if (own.previous != preface_.previous) preface_.previous.reset();
  if (preface_.rounding.empty()) preface_.rounding = own.rounding;
  if (!own.rounding.empty() && own.rounding != preface_.rounding) {
    return fail(ErrorKind::mismatch, "its shard is in {}, and another in {}",
                printable(own.rounding), printable(preface_.rounding));
  }
  for (std::int64_t index = 0; reader.has_more(); ++index) {
    Entry entry = Entry::read(reader);
    if (!reader.ok()) break;
    auto found = by_name_.find(entry.name);
    if (found == by_name_.end()) {
      Tensor& added =
          tensors_.emplace_back(Tensor{entry.name, entry.dtype, entry.shape, entry.scales});
      found = by_name_.emplace(added.name, &added).first;
    }
    Tensor& tensor = *found->second;
    if (entry.dtype != tensor.dtype || entry.shape != tensor.shape ||
        entry.scales != tensor.scales) {
      return fail(ErrorKind::mismatch, "{} is {} there, and {} in another offer", quote(entry.name),
                  describe_form(entry.dtype, entry.shape, entry.scales),
                  describe_form(tensor.dtype, tensor.shape, tensor.scales));
    }
    if (volume(entry.box) != 0) tensor.slices.push_back({holder, index, std::move(entry.box)});
  }
  if (reader.ok()) return {};
  return fail(ErrorKind::corrupt, "its list of tensors is damaged");
}

Result<> Catalog::finish() {
  for (Tensor& tensor : tensors_) KVLANE_TRY(find_pieces(tensor));
  return {};
}

const Tensor* Catalog::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

}  // namespace kvlane::feed
