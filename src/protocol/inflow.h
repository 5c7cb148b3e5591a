// What decode may read of one direct pull's payload, and what of that prefill has confirmed.
//
// Bytes count only once prefill has said, after they were read, that their offer still stood.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "cache/selection.h"

namespace kvlane::protocol {

class Inflow {
 public:
  // `source` is the payload in prefill's cache.
  explicit Inflow(SharedSelection source) : source_(std::move(source)) {}

  [[nodiscard]] const SharedSelection& source() const { return source_; }

  void move_to(const LocalCache& cache, SharedTables blocks) {
    source_ = source_->in(cache, std::move(blocks));
  }

  void grant(PayloadRange range) { granted_.push_back(range); }
  // Whole elements, to be passed to `read` later, or to `take_back` if the read has failed.
  std::optional<PayloadRange> take(std::int64_t max_bytes);
  void read(PayloadRange range);
  void take_back(PayloadRange range);

  // If it is time to ask for a confirmation: the bytes read so far, by which it is known.
  std::optional<std::int64_t> ask();
  // The ranges that count from now on. None, unless that is the answer to the last question.
  std::vector<PayloadRange> confirm(std::int64_t bytes);

  bool has_turn = false;
  std::int64_t placed_tokens = 0;  // As the grant with its tables has stated.

 private:
  SharedSelection source_;
  std::deque<PayloadRange> granted_;
  std::int64_t reading_ = 0;
  std::int64_t read_bytes_ = 0;
  std::vector<PayloadRange> unasked_;
  std::int64_t asked_bytes_ = 0;
  std::vector<PayloadRange> asked_;
};

}  // namespace kvlane::protocol
