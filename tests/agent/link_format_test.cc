// What travels on a link, word by word as docs/protocol.md has it. Released peers depend on it.
#include <array>
#include <bit>

#include <gtest/gtest.h>

#include "agent/channel/chunk.h"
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
  using transport::LinkDescription;
  LinkDescription address{.endpoint = "end",
                          .ring = {{11, 12}, 4},
                          .process = {13, 14, 15},
                          .pool = {{16, 17, {18, 19}, "k"}},
                          .no_keys = "no"};
  const std::string first = words({3}) + "end" + words({11, 12, 4, 13, 14, 15, 2}) + "no" +
                            words({1, 16, 17, 18, 19, 1}) + "k";
  EXPECT_EQ(LinkDescription::decode(first).value().encode(), address.encode());

  address.ring.slot_bytes = 1 << 20;
  address.pool_on_gpu = true;
  address.device_ring.address = {{20, 21}, {{"h", 22, 23}}};
  address.device_pool.why_not = "why";
  address.bypass_token = 24;
  const std::string whole = first + words({1 << 20, 1, 0, 20, 21, 1, 1}) + "h" +
                            words({22, 23, 3}) + "why" + words({0, 0, 0, 24});
  EXPECT_EQ(address.encode(), whole);
  EXPECT_EQ(LinkDescription::decode(whole + words({25})).value().encode(), whole);
  EXPECT_EQ(LinkDescription::decode(LinkDescription{.ring = {.slots = 9}}.encode()).error().kind,
            ErrorKind::corrupt);
}

TEST(LinkFormat, OnlyALabelledSignalIsLongerThanThreeWords) {
  using transport::Signal;
  for (const auto& [type, bytes] :
       {std::pair{1U, 12U}, {6, 12}, {7, 80}, {9, 80}, {10, 12}, {12, 12}}) {
    const Signal signal{static_cast<Signal::Type>(type)};
    EXPECT_EQ(signal.bytes().size(), bytes);
    EXPECT_TRUE(Signal::read(signal.bytes()));
    EXPECT_FALSE(Signal::read(signal.bytes().first(bytes - 1)));
  }
}

TEST(LinkFormat, AChunksHeaderHasTheDocumentedFields) {
  ChunkHeader header = ChunkHeader::of({.claimant = 1, .claim = 2, .offset = 3, .bytes = 4});
  header.payload_sum = {.words = 5, .products = 6};
  using Words = std::array<std::uint64_t, 8>;
  EXPECT_EQ(std::bit_cast<Words>(header), (Words{1, 2, 3, 4, 10, 0x0D12A6F9B7B4081C, 5, 6}));
}

}  // namespace
}  // namespace kvlane::test
