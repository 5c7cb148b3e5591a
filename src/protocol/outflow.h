// What prefill has sent of one pull's payload, and which range is next.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "cache/selection.h"
#include "protocol/coverage.h"

namespace kvlane::protocol {

// A layer's ready tokens once all of the offer's are, so that a last, partial block is too.
inline constexpr std::int64_t kAllReady = 2 * kMaxTokens;

class Outflow {
 public:
  // `first_layer` is the cache's.
  Outflow(SharedSelection selection, std::int64_t first_layer);
  explicit Outflow(SharedParcel parcel);

  // The first bytes that are ready and not yet taken. `ready` has each layer's ready tokens, and is
  // empty if all are.
  std::optional<PayloadRange> take(std::span<const std::int64_t> ready, std::int64_t max_bytes);
  // The same, but a chunk is at most four times as long as all before it together, so that the
  // first bytes are on the wire while the next are being gathered.
  std::optional<PayloadRange> take_chunk(std::span<const std::int64_t> ready,
                                         std::int64_t max_bytes, std::int64_t link);
  // The chunks that were taken for that link are to be taken again, before all others, unless they
  // lie within one of `except`, which is in ascending order.
  void take_back(std::int64_t link, std::span<const PayloadRange> except);

  void move_to(const LocalCache& cache, SharedTables blocks) {
    selection_ = selection_->in(cache, std::move(blocks));
  }
  // One of the two is null.
  [[nodiscard]] const SharedSelection& selection() const { return selection_; }
  [[nodiscard]] const SharedParcel& parcel() const { return parcel_; }

 private:
  SharedSelection selection_;
  SharedParcel parcel_;
  std::int64_t first_layer_ = 0;
  std::vector<std::int64_t> taken_;  // For each portion, up to where in the payload.
  std::size_t first_open_ = 0;       // The portions before it are all taken.
  std::int64_t chunked_bytes_ = 0;
  std::vector<std::pair<std::int64_t, PayloadRange>> sent_;  // Each chunk's link and range.
  std::deque<PayloadRange> queued_;  // What was lost, and a parcel, all of which is ready.
};

}  // namespace kvlane::protocol
