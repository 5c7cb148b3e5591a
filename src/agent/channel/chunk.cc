#include "agent/channel/chunk.h"

#include <utility>

#include "core/error.h"
#include "kernels/copy.h"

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

Result<ChunkHeader> ChunkHeader::read(const transport::Label& label, std::size_t data_bytes) {
  const auto header = std::bit_cast<ChunkHeader>(label);
  if (header.header_sum != sum_of_header(header)) {
    return fail(ErrorKind::corrupt, "a chunk's header failed its checksum");
  }
  if (std::cmp_not_equal(header.range.bytes, data_bytes)) {
    return fail(ErrorKind::corrupt, "a chunk of {} bytes arrived with {}", header.range.bytes,
                data_bytes);
  }
  return header;
}

}  // namespace kvlane
