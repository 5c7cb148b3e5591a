// Catalogs, cuts and answers. The literals here are what other versions of kvlane see.
#include <bit>

#include "feed/holdings.h"
#include "kernels/copy.h"
#include "tests/support/results.h"

namespace kvlane::test {
namespace {

class Feed : public testing::Test {
 protected:
  // Rows 2 and 3 of a tensor of 4 by 2.
  static std::map<std::string, Slice> slices(std::array<float, 4>& values) {
    return {{"module.w", {{values.data(), DType::float32, {}, {2, 2}}, {4, 2}, {2, 0}}}};
  }

  template <class Word>
  std::vector<Word> ask(const Question& question) {
    const SharedParcel parcel = must(holdings_->answer(question));
    std::vector<Word> answer(parcel->bytes() / sizeof(Word), 9);
    const auto bytes = std::as_writable_bytes(std::span(answer));
    const Checksum sum = must(parcel->move(0, bytes, 7));
    EXPECT_EQ(sum, checksum(bytes, 7));
    return answer;
  }

  std::array<float, 4> now_{1, -448, 2, 896};
  std::array<float, 4> before_{1, -448, 4, 896};
  std::shared_ptr<feed::Holdings> holdings_ =
      must(feed::Holdings::of(slices(now_), {{"v", slices(before_)}}));
};

using Words32 = std::vector<std::uint32_t>;
constexpr auto k448 = std::bit_cast<std::uint32_t>(448.0F);
constexpr auto k896 = std::bit_cast<std::uint32_t>(896.0F);

TEST_F(Feed, ACatalogHasTheDocumentedForm) {
  EXPECT_EQ(ask<std::int64_t>({}),
            (feed::Words{0, 1, 1, 'v', 1, 'w', 0, 2, 4, 2, 1, 2, 2, 0, 2, 0}));
}

TEST_F(Feed, AnswersHaveTheDocumentedForm) {
  // Row 1 as bfloat16.
  EXPECT_EQ(ask<std::uint32_t>({0, 0, 2, 0, 0, 1, 1, 0, 2}),
            (Words32{0x44604000, 0, 0, 0, k896, 0, 0, 0}));
  // Column 0 by channel: 1 / 1 and 2 / 2.
  const Question column{0, 2, 3, 0, 0, 0, 2, 0, 2, 1, 2, 0, 2, 0, 1, 1, 0};
  EXPECT_EQ(ask<std::uint32_t>(column), (Words32{0x3838, 0, 0, 0, k448, k896, 0, 0}));
  // Its second code has changed.
  Question changes = column;
  changes[4] = 4;
  const std::array codes{std::byte{0x38}, std::byte{0x38}};
  const auto sum = std::bit_cast<std::array<std::uint32_t, 4>>(checksum(codes, 0));
  EXPECT_EQ(ask<std::uint32_t>(changes), (Words32{0x138, 0, 0, 0, k448, k896, 0, 0, sum[0], sum[1],
                                                  sum[2], sum[3], 1, 0, 0, 0}));
  // The maximum of the whole slice, and then its first value under a maximum of 896.
  EXPECT_EQ(ask<std::uint32_t>({0, 3, 3, 0, 0, 0, 2, 0, 2, 2, 2, 0, 2, 0, 2, 0, 0,  //
                                0, 4, 3, 0, 0, 0, 1, 0, 1, 1, 1, 0, 1, 0, 1, 0, 0, k896}),
            (Words32{k896, 0, 0, 0, 0x30, 0, 0, 0}));
}

TEST_F(Feed, ACutThatIsBeyondItsSliceOrCutShortIsRefused) {
  for (const Question& question : std::vector<Question>{{1, 0, 2, 0, 0, 1, 1, 0, 2},
                                                        {0, 0, 2, 0, 0, 1, 2, 0, 2},
                                                        {0, 0, 2, 0, 0, 1, 1, 0},
                                                        {0, 0, 3, 0, 0, 1, 1, 0, 2}})
    EXPECT_TRUE(fails(holdings_->answer(question), ErrorKind::corrupt, "isn't valid"));
}

}  // namespace
}  // namespace kvlane::test
