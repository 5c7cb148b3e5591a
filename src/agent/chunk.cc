#include "agent/chunk.h"

#include <cstring>

#include "core/error.h"

namespace kvlane {
namespace {

constexpr std::uint64_t kHeaderSeed = 0x31656E616C766B21;  // "!kvlane1"

Checksum sum_of_header(const ChunkHeader& header) {
  return checksum(std::as_bytes(std::span(&header.range, 1)), kHeaderSeed);
}

}  // namespace

ChunkHeader ChunkHeader::of(const protocol::ChunkRange& range) {
  ChunkHeader header{.range = range};
  header.header_sum = sum_of_header(header);
  return header;
}

Result<ChunkHeader> ChunkHeader::read(std::span<const std::byte> chunk) {
  ChunkHeader header;
  if (chunk.size() >= sizeof header) std::memcpy(&header, chunk.data(), sizeof header);
  if (header.header_sum != sum_of_header(header)) {
    return fail(ErrorKind::corrupt, "a chunk's header failed its checksum");
  }
  if (static_cast<std::size_t>(header.range.bytes) != chunk.size() - sizeof header) {
    return fail(ErrorKind::corrupt, "a chunk of {} bytes arrived with {}", header.range.bytes,
                chunk.size() - sizeof header);
  }
  return header;
}

std::size_t pack(const LocalCache& cache, const protocol::Chunk& chunk, std::span<std::byte> slot,
                 Stores stores) {
  const std::int64_t bytes = chunk.range.bytes;
  ChunkHeader header = ChunkHeader::of(chunk.range);
  header.payload_sum = chunk.selection->gather(
      cache, chunk.range.offset, slot.subspan(sizeof header, bytes), header.payload_seed(), stores);
  std::memcpy(slot.data(), &header, sizeof header);
  return sizeof header + bytes;
}

bool unpack(const LocalCache& cache, const protocol::Chunk& chunk, const ChunkHeader& header,
            std::span<const std::byte> slot, Stores stores) {
  return header.payload_sum == chunk.selection->scatter(cache, header.range.offset,
                                                        slot.subspan(sizeof header),
                                                        header.payload_seed(), stores);
}

}  // namespace kvlane
