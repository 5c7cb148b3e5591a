// The header of a chunk on the packed path. The chunk's data is a range of one claim's payload.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "kernels/checksum.h"
#include "protocol/actions.h"
#include "transport/slot.h"

namespace kvlane {

// One cache line, so that data which follows it starts on the next. Little-endian.
struct ChunkHeader {
  // Fails if the header is damaged, or if the chunk's data isn't as long as it says.
  static Result<ChunkHeader> read(const transport::Label& label, std::size_t data_bytes);
  // As yet without the payload's sum.
  static ChunkHeader of(const protocol::ChunkRange& range);

  [[nodiscard]] transport::Label label() const { return std::bit_cast<transport::Label>(*this); }
  [[nodiscard]] std::uint64_t payload_seed() const {
    return header_sum.words ^ header_sum.products;
  }

  protocol::ChunkRange range{};
  // Of the range, and checked before that is used. It also seeds the payload's checksum,
  // so that a payload passes only under its own header.
  Checksum header_sum{};
  Checksum payload_sum{};
};

}  // namespace kvlane
