#include "protocol/inflow.h"

#include <utility>

#include "protocol/coverage.h"

namespace kvlane::protocol {
namespace {

// In a long pull, layers are announced about this far apart. Each costs a round trip.
constexpr std::int64_t kConfirmEveryBytes = 64 << 20;

}  // namespace

std::optional<PayloadRange> Inflow::take(std::int64_t max_bytes) {
  if (granted_.empty()) return std::nullopt;
  ++reading_;
  return cut_front(granted_, *source_, max_bytes);
}

void Inflow::take_back(PayloadRange range) {
  --reading_;
  granted_.push_front(range);
}

void Inflow::read(PayloadRange range) {
  --reading_;
  read_bytes_ += range.bytes;
  unasked_.push_back(range);
}

std::optional<std::int64_t> Inflow::ask() {
  const bool idle = reading_ == 0 && granted_.empty();
  if (!asked_.empty() || unasked_.empty() ||
      (!idle && read_bytes_ - asked_bytes_ < kConfirmEveryBytes))
    return std::nullopt;
  asked_ = std::exchange(unasked_, {});
  return asked_bytes_ = read_bytes_;
}

std::vector<PayloadRange> Inflow::confirm(std::int64_t bytes) {
  if (bytes != asked_bytes_) return {};
  return std::exchange(asked_, {});
}

}  // namespace kvlane::protocol
