#include "protocol/outflow.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace kvlane::protocol {

Outflow::Outflow(SharedSelection selection, std::int64_t first_layer)
    : selection_(std::move(selection)),
      first_layer_(first_layer),
      taken_(selection_->plan().portions.size()) {
  for (std::size_t portion = 0; portion < taken_.size(); ++portion)
    taken_[portion] = selection_->start(portion);
}

Outflow::Outflow(SharedParcel parcel)
    : parcel_(std::move(parcel)), queued_{{0, parcel_->bytes()}} {}

std::optional<PayloadRange> Outflow::take(std::span<const std::int64_t> ready,
                                          std::int64_t max_bytes) {
  if (parcel_) return std::nullopt;
  const Selection& payload = *selection_;
  while (first_open_ < taken_.size() && taken_[first_open_] == payload.start(first_open_ + 1))
    ++first_open_;
  std::optional<PayloadRange> range;
  for (std::size_t portion = first_open_; portion < taken_.size(); ++portion) {
    // A range runs on into the next portion only if nothing lies between.
    if (range && range->offset + range->bytes != taken_[portion]) break;
    const std::int64_t offset = range ? range->offset : taken_[portion];
    const std::int64_t tokens =
        ready.empty() ? kAllReady : ready[payload.plan().portions[portion].layer - first_layer_];
    const std::int64_t end =
        payload.align(std::min(payload.end_before(portion, tokens), offset + max_bytes));
    if (end <= taken_[portion]) continue;
    range = PayloadRange{offset, end - offset};
    taken_[portion] = end;
  }
  return range;
}

std::optional<PayloadRange> Outflow::take_chunk(std::span<const std::int64_t> ready,
                                                std::int64_t max_bytes, std::int64_t link) {
  constexpr std::int64_t kFirstChunkBytes = 1 << 20;
  // A power of two, so that a short chunk costs the later ones no alignment.
  const auto most = static_cast<std::int64_t>(
      std::bit_floor(static_cast<std::uint64_t>(std::max(kFirstChunkBytes, 4 * chunked_bytes_))));
  const Payload& payload = parcel_ ? static_cast<const Payload&>(*parcel_) : *selection_;
  const auto range = queued_.empty() ? take(ready, std::min(max_bytes, most))
                                     : cut_front(queued_, payload, max_bytes);
  if (!range) return range;
  chunked_bytes_ += range->bytes;
  sent_.emplace_back(link, *range);
  return range;
}

void Outflow::take_back(std::int64_t link, std::span<const PayloadRange> except) {
  std::erase_if(sent_, [&](const auto& chunk) {
    const auto& [carrier, range] = chunk;
    if (carrier != link) return false;
    const auto after = std::ranges::upper_bound(except, range.offset, {}, &PayloadRange::offset);
    const bool arrived =
        after != except.begin() && range.offset - after[-1].offset + range.bytes <= after[-1].bytes;
    if (!arrived) queued_.push_back(range);
    return true;
  });
}

}  // namespace kvlane::protocol
