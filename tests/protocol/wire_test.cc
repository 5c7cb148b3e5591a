// The formats that cross the wire. The literals here are what other versions of kvlane see.
#include <random>

#include "protocol/coverage.h"
#include "protocol/message.h"
#include "protocol/readers.h"
#include "protocol/ticket.h"
#include "tests/support/results.h"
#include "tests/support/test_cache.h"

namespace kvlane::test {
namespace {

using namespace protocol;  // NOLINT(google-build-using-namespace)

TEST(Messages, HaveTheDocumentedForm) {
  const CacheDescription cache{.model = "m",
                               .layers = {{{.dtype = DType::float8_e5m2, .block_size = 16}}}};
  const std::vector<std::pair<Message, std::string>> cases{
      {Hello{.incarnation = UINT64_MAX, .address = "h:1", .peer_timeout_ms = 9, .cache = cache},
       R"({"address":"h:1","allow_lossy":true,"cache":{"first_layer":0,"layers":[[{"block_size":)"
       R"(16,"dtype":"float8_e5m2","head_size":1,"heads":1,"packing":"","pairing":"none",)"
       R"("total_heads":1,"whole_blocks":false,"window":1073741824}]],"model":"m",)"
       R"("total_layers":1,"tp_rank":0,"tp_size":1},)"
       R"("capacity":{"cards":1,"gpu":false,"lanes_per_card":1,"most_links":64,)"
       R"("slot_bytes":0,"window":8},)"
       R"("direct":{"exports":false,"mappable":false,"maps":false,"path":"auto","reads":false},)"
       R"("incarnation":18446744073709551615,"lease_ms":0,"locality":"","oldest_version":1,)"
       R"("peer_timeout_ms":9,"resumption":{"attempt":0,"probe":false,"received":0,"session":0},)"
       R"("transports":[],"type":"hello","version":1,"wanted_incarnation":0})"},
      {Challenge{{1, 2}}, R"({"nonce":[1,2],"type":"challenge"})"},
      {Proof{1, "ab"}, R"({"signature":"ab","type":"proof","wanted_incarnation":1})"},
      {Heartbeat{3, {1, 2}, 4}, R"({"by_link":[1,2],"chunks":3,"received":4,"type":"heartbeat"})"},
      {LinkLost{1, 2, {ErrorKind::io, ""}},
       R"({"epoch":2,"error":{"kind":"io","message":""},"link":1,"type":"link_lost"})"},
      {Relink{1, 2}, R"({"epoch":2,"link":1,"type":"relink"})"},
      {Resend{1, 2, {{3, 4}}},
       R"({"claim":1,"except":[{"bytes":4,"offset":3}],"link":2,"type":"resend"})"},
      {Goodbye{{ErrorKind::denied, "no"}},
       R"({"error":{"kind":"denied","message":"no"},"type":"goodbye"})"},
      {LinkAddress{std::string("\0\xFF", 2), {{1, 2, {{3, {4, 5, 6, 7}}}}}, 8},
       R"({"address":"00ff","epoch":0,"link":8,)"
       R"("placement":[{"blocks":2,"group":1,"planes":[{"address":3,)"
       R"("strides":[4,5,6,7]}]}],"type":"link_address"})"},
      {Readable{1, {{2, 3}}, {{4, 5}}},
       R"({"blocks":[[2,3]],"claim":1,"ranges":[{"bytes":5,"offset":4}],"type":"readable"})"},
      {Readable{1, {}, {}, 6},
       R"({"blocks":[],"claim":1,"placed_tokens":6,"ranges":[],"type":"readable"})"},
      {Fetch{1, {2, 3}, 4}, R"({"bytes":4,"claim":1,"question":[2,3],"type":"fetch"})"},
      {Release{1, {}, 2, 3}, R"({"claim":1,"error":null,"rank":2,"ranks":3,"type":"release"})"},
      {Confirm{1, 2}, R"({"bytes":2,"claim":1,"type":"confirm"})"},
      {Confirmed{1, 2}, R"({"bytes":2,"claim":1,"type":"confirmed"})"},
      {UsePlan{{{Portion{.layer = 1, .heads = 2, .unit_bytes = 8, .tile_units = 4, .window = 9}}}},
       R"({"parts":[{"dtype":"uint8","first_head":0,"first_plane":0,"heads":2,"layer":1,"order":)"
       R"(["plane","token","head","dim"],"planes":1,"tile_units":4,"unit_bytes":8,)"
       R"("unit_tokens":1,"window":9}],"type":"use_plan"})"},
      {UseScales{{{{0.5F}, {1, 2}}}, 3},
       R"({"id":3,"scales":[[[0.5],[1.0,2.0]]],"type":"use_scales"})"},
      {Claim{1, 2, {3, 4}, true},
       R"({"claim":1,"key":[3,4],"offer":2,"send_scales":true,"type":"claim"})"},
      {ClaimById{1, "r", 2}, R"({"claim":1,"request_id":"r","timeout_ms":2,"type":"claim_by_id"})"},
      {Offered{1, 2, {3, 4, 5, 6, 7, 8, 9}, {{{0.5F}}}},
       R"({"claim":1,"lease_ms":2,"scales":[[[0.5]]],"terms":{"layers":7,"model":6,"num_tokens":3,)"
       R"("prompt":5,"scales":9,"tp_size":8,"weights_version":4},"type":"offered"})"},
      {Renew{1}, R"({"claim":1,"type":"renew"})"},
      {protocol::Pull{1, 2, 3, "v", 4, 5, 6},
       R"({"claim":1,"direct":false,"end_token":3,"first_token":2,"offered_scales":5,"prompt":4,)"
       R"("type":"pull","weights_version":"v","wire_scales":6})"},
      {Release{1}, R"({"claim":1,"error":null,"type":"release"})"},
      {Release{1, Error{ErrorKind::cancelled, ""}},
       R"({"claim":1,"error":{"kind":"cancelled","message":""},"type":"release"})"},
      {Unclaim{1}, R"({"claim":1,"type":"unclaim"})"},
      {Refuse{1, {ErrorKind::expired, ""}},
       R"({"claim":1,"error":{"kind":"expired","message":""},"type":"refuse"})"}};
  for (const auto& [message, text] : cases) {
    EXPECT_EQ(encode(message), text);
    EXPECT_EQ(encode(must(decode(text))), text);
  }
}

TEST(Messages, ScalesSurviveExactly) {
  for (const float scale : {0.1F, 1.0F / 448, 1e-38F, 3.4028235e38F}) {
    const UseScales message{{{{scale}}}};
    EXPECT_EQ(std::get<UseScales>(must(decode(encode(message)))).scales, message.scales);
  }
}

TEST(Messages, TolerateALaterVersion) {
  EXPECT_TRUE(std::holds_alternative<Unknown>(must(decode(R"({"type":"new","x":1})"))));
  EXPECT_EQ(std::get<Renew>(must(decode(R"({"type":"renew","claim":7,"new":[{}]})"))).claim, 7U);
  const auto refuse = must(decode(R"({"type":"refuse","error":{"kind":"new"}})"));
  EXPECT_EQ(std::get<Refuse>(refuse).error.kind, ErrorKind::io);
  const auto hello = must(decode(R"({"type":"hello","version":9,"oldest_version":8,"cache":1})"));
  EXPECT_FALSE(std::get<Hello>(hello).speaks_our_version());
}

TEST(Messages, MalformedOnesNameTheField) {
  const auto refused = [](const std::string& text, const std::string& words) {
    return fails(decode(text), ErrorKind::corrupt, words);
  };
  EXPECT_TRUE(refused("", "not a JSON object"));
  EXPECT_TRUE(refused(R"({"type":3})", "not a string"));
  EXPECT_TRUE(refused(R"({"type":"renew","claim":-1})", "claim: "));
  EXPECT_TRUE(refused(R"({"type":"pull","end_token":9223372036854775808})", "end_token: "));
  EXPECT_TRUE(refused(R"({"type":"claim","key":[1]})", "key: a list of the wrong length"));
  EXPECT_TRUE(refused(R"({"type":"link_address","address":"abc"})", "not hexadecimal"));
  EXPECT_TRUE(refused(R"({"type":"hello","cache":{"layers":[[{"dtype":"int4"}]]}})", "\"int4\""));
  const std::string deep = std::string(200'000, '[') + std::string(200'000, ']');
  EXPECT_TRUE(refused(R"({"type":"claim","key":)" + deep + "}", "key: "));
}

TEST(Tickets, HaveTheDocumentedForm) {
  const Ticket ticket{"[::1]:7100",          0xABC,           17,
                      {1, UINT64_MAX},       Duration(30000), "a/b \"\xC3\xA9",
                      {16, 1, 2, 3, 4, 5, 6}};
  const std::string text =
      "kv1/[::1]:7100/abc/11/1/ffffffffffffffff/7530/a%2fb%20%22%c3%a9/10/1/2/3/4/5/6/0/";
  EXPECT_EQ(ticket.format(), text);
  EXPECT_EQ(must(Ticket::parse(text)).format(), text);
  EXPECT_EQ(must(Ticket::parse(text + "later/0/")).format(), text);
  for (std::size_t length = 0; length < text.size(); ++length) {
    EXPECT_TRUE(fails(Ticket::parse(text.substr(0, length)), ErrorKind::invalid_argument))
        << length;
  }
}

TEST(Secrets, SignWithHmacSha256) {
  // As Python's hmac and hashlib have them.
  EXPECT_EQ(Secret("a secret of some length").sign("text"), "bf0463ba2f25d82f1b7fd74c85ee3ef6");
  EXPECT_EQ(strong_digest("text"), (OfferKey{0x59f596b93e9e2d98, 0x76f3de94d1f433e6}));
}

TEST(Digests, AreXxh3OfLittleEndianIds) {
  EXPECT_EQ(digest_of("a"), 0xE6C632B61E964E1F);
  EXPECT_EQ(digest_of(Blocks{0x61}), digest_of(std::string_view("a\0\0\0\0\0\0\0", 8)));
}

TEST(Tickets, TheLongestFitsTheLimit) {
  const Ticket ticket{
      std::string(253, '%') + ":65535",
      UINT64_MAX,
      UINT64_MAX,
      {UINT64_MAX, UINT64_MAX},
      kMaxDuration,
      std::string(1024, ' '),
      {kMaxTokens, UINT64_MAX, UINT64_MAX, UINT64_MAX, kMaxLayers, kMaxRanks, UINT64_MAX}};
  const Secret secret("secret");
  EXPECT_EQ(must(Ticket::parse(ticket.format(secret), secret)).format(), ticket.format());
}

TEST(Tickets, MalformedOnesAreRefused) {
  for (const char* text : {"kv2/h:1/1/1/1/1/1/r/", "kv1/h:1/1/1/1/1/0/r/", "kv1/h:1/x/1/1/1/1/r/",
                           "kv1/h:1/1/1/1/1/ffffffffffffffff/r/", "kv1/h:1/1/1/1/1/1/%f/",
                           "kv1/h:1/1/1/1/1/1/%ff/", "kv1/h:1/1/1/1/1/1/a b/"}) {
    EXPECT_TRUE(
        fails(Ticket::parse(std::string(text) + "1/0/0/0/1/1/0/0/"), ErrorKind::invalid_argument))
        << text;
  }
  EXPECT_TRUE(fails(Ticket::parse(std::string(4097, 'k')), ErrorKind::invalid_argument, "limit"));
}

TEST(Coverages, AgreeWithABitmap) {
  std::mt19937_64 random(1);
  for (int round = 0; round < 300; ++round) {
    Coverage coverage;
    std::vector<bool> covered(40);
    for (int step = 0; step < 60; ++step) {
      const std::int64_t begin = between(0, 35, random);
      const std::int64_t end = begin + between(1, 4, random);
      const auto count = std::count(covered.begin() + begin, covered.begin() + end, true);
      auto expected = count == end - begin ? Coverage::Added::repeated : Coverage::Added::partly;
      if (count == 0) {
        expected = Coverage::Added::fresh;
        std::fill(covered.begin() + begin, covered.begin() + end, true);
      }
      ASSERT_EQ(coverage.add(begin, end), expected);
    }
  }
}

TEST(ReaderCounts, AReaderIsEveryRankOfEveryStage) {
  const auto rank = [](std::int64_t tp_rank, std::int64_t tp_size, std::int64_t first, int layers) {
    return Reader{tp_rank, tp_size, first, first + layers, 3};
  };
  Readers readers;
  for (const auto& part :
       {rank(0, 2, 1, 2), rank(0, 2, 1, 2), rank(1, 2, 0, 1), rank(1, 2, 1, 2)}) {
    readers.add(part);
    EXPECT_EQ(readers.complete(), 0);
  }
  readers.add(rank(0, 2, 0, 1));
  EXPECT_EQ(readers.complete(), 1);
  readers.add(rank(0, 1, 0, 3));
  EXPECT_EQ(readers.complete(), 2);
}

}  // namespace
}  // namespace kvlane::test
