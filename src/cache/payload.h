// The bytes that one claim moves, as the protocol and the channels see them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/checksum.h"
#include "kvlane/result.h"

namespace kvlane {

class Gpu;

struct PayloadRange {
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
};

class Payload {
 public:
  virtual ~Payload() = default;

  [[nodiscard]] virtual std::int64_t bytes() const = 0;
  // The start of the unit that `offset` is in. A chunk begins and ends only at those.
  [[nodiscard]] virtual std::int64_t align(std::int64_t offset) const = 0;
};

// A payload that is no part of a cache, and so moves its own bytes. Each unit fits any chunk.
class Parcel : public Payload {
 public:
  // That does the moving, and must reach the chunk. Null for the CPU.
  [[nodiscard]] virtual Gpu* gpu() const = 0;
  // The sender's parcel fills the chunk, and the receiver's drains it. It returns the chunk's
  // checksum once that is done. Threads may move different ranges at once.
  virtual Result<Checksum> move(std::int64_t offset, std::span<std::byte> chunk,
                                std::uint64_t seed) const = 0;
};

using SharedParcel = std::shared_ptr<const Parcel>;

// Says which parcel is wanted. Its meaning is between the one who asks and the Holder.
using Question = std::vector<std::int64_t>;

// What an offer of weights has in place of blocks.
class Holder {
 public:
  virtual ~Holder() = default;

  // It checks the question, which is a peer's, but touches no weight.
  virtual Result<SharedParcel> answer(const Question& question) const = 0;
};

}  // namespace kvlane
