// A chunk on the packed path: a header, then a range of one claim's payload.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "cache/local_cache.h"
#include "kernels/copy.h"
#include "protocol/actions.h"

namespace kvlane {

// One cache line, so that the payload starts on the next. Little-endian.
struct ChunkHeader {
  // Fails if the header is damaged, or if the chunk isn't as long as it says.
  static Result<ChunkHeader> read(std::span<const std::byte> chunk);
  // As yet without the payload's sum.
  static ChunkHeader of(const protocol::ChunkRange& range);

  [[nodiscard]] std::uint64_t payload_seed() const {
    return header_sum.words ^ header_sum.products;
  }

  protocol::ChunkRange range{};
  // Of the range, and checked before that is used. It also seeds the payload's checksum,
  // so that a payload passes only under its own header.
  Checksum header_sum{};
  Checksum payload_sum{};
};
static_assert(sizeof(ChunkHeader) == 64);

// Writes header and payload into `slot`, and returns their length.
std::size_t pack(const LocalCache& cache, const protocol::Chunk& chunk, std::span<std::byte> slot,
                 Stores stores);

// Inserts the payload and verifies it. Returns whether it was intact.
bool unpack(const LocalCache& cache, const protocol::Chunk& chunk, const ChunkHeader& header,
            std::span<const std::byte> slot, Stores stores = Stores::cached);

}  // namespace kvlane
