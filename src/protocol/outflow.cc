#include "protocol/outflow.h"

#include <algorithm>
#include <utility>

namespace kvlane::protocol {

Outflow::Outflow(SharedSelection selection, std::int64_t first_layer)
    : selection_(std::move(selection)),
      first_layer_(first_layer),
      taken_(selection_->plan().parts.size()) {
  for (std::size_t part = 0; part < taken_.size(); ++part) taken_[part] = selection_->start(part);
}

std::optional<StreamRange> Outflow::take(std::span<const std::int64_t> ready,
                                         std::int64_t max_bytes) {
  const Selection& stream = *selection_;
  while (first_open_ < taken_.size() && taken_[first_open_] == stream.start(first_open_ + 1))
    ++first_open_;
  std::optional<StreamRange> range;
  for (std::size_t part = first_open_; part < taken_.size(); ++part) {
    // A range runs on into the next part only if nothing lies between.
    if (range && range->offset + range->bytes != taken_[part]) break;
    const std::int64_t offset = range ? range->offset : taken_[part];
    const std::int64_t tokens =
        ready.empty() ? kAllReady : ready[stream.plan().parts[part].layer - first_layer_];
    const std::int64_t end =
        stream.align(std::min(stream.end_before(part, tokens), offset + max_bytes));
    if (end <= taken_[part]) continue;
    range = StreamRange{offset, end - offset};
    taken_[part] = end;
  }
  return range;
}

}  // namespace kvlane::protocol
