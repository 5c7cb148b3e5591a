// What travels on a link, word by word as docs/protocol.md has it. Released peers depend on it.
#include <array>
#include <bit>

#include <gtest/gtest.h>

#include "agent/chunk.h"
#include "transport/wire.h"

namespace kvlane::test {
namespace {

std::string words(std::initializer_list<std::uint64_t> values) {
  std::string bytes;
  for (const std::uint64_t value : values)
    for (int shift = 0; shift < 64; shift += 8) bytes += static_cast<char>(value >> shift);
  return bytes;
}

TEST(LinkFormat, AnAddressHasTheDocumentedFieldsAndMayGainMore) {
  const transport::LinkDescription address{.endpoint = "end",
                                           .ring = {11, 12},
                                           .ring_slots = 4,
                                           .process = {13, 14, 15},
                                           .pool = {{16, 17, {18, 19}, "k"}},
                                           .no_keys = "no"};
  const std::string bytes = words({3}) + "end" + words({11, 12, 4, 13, 14, 15, 2}) + "no" +
                            words({1, 16, 17, 18, 19, 1}) + "k";
  EXPECT_EQ(address.encode(), bytes);
  EXPECT_EQ(transport::LinkDescription::decode(bytes + words({20})).value().encode(), bytes);
  EXPECT_EQ(transport::LinkDescription::decode(transport::LinkDescription{.ring_slots = 9}.encode())
                .error()
                .kind,
            ErrorKind::corrupt);
}

TEST(LinkFormat, AChunksHeaderHasTheDocumentedFields) {
  ChunkHeader header = ChunkHeader::of({.claimant = 1, .claim = 2, .offset = 3, .bytes = 4});
  header.payload_sum = {.words = 5, .products = 6};
  using Words = std::array<std::uint64_t, 8>;
  EXPECT_EQ(std::bit_cast<Words>(header), (Words{1, 2, 3, 4, 10, 0x0D12A6F9B7B4081C, 5, 6}));
}

}  // namespace
}  // namespace kvlane::test
