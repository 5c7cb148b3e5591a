// An input is words: after a first byte of 'c' a peer's catalog, and otherwise a question to an
// offer. A word takes two bytes, or if the second is above 127, eight more.
#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/text.h"
#include "feed/holdings.h"
#include "feed/need.h"
#include "tests/fuzz/targets.h"

namespace kvlane::fuzz {
namespace {

feed::Words to_words(std::string_view input) {
  feed::Words words;
  while (input.size() >= 2) {
    const auto high = static_cast<std::uint8_t>(input[1]);
    words.push_back(static_cast<std::uint8_t>(input[0]) | high << 8);
    input.remove_prefix(2);
    if (high > 127) input.remove_prefix(input.copy(reinterpret_cast<char*>(&words.back()), 8));
  }
  return words;
}

std::string to_input(char kind, const feed::Words& words) {
  std::string input(1, kind);
  for (const std::int64_t word : words) {
    const bool is_long = word < 0 || word > 0x7FFF;
    if (is_long) input += "\xFF\xFF";
    input.append(reinterpret_cast<const char*>(&word), is_long ? 8 : 2);
  }
  return input;
}

// Each array is an allocation of its own, so that the sanitizers see a read beyond it.
const feed::Holdings& holdings() {
  static std::vector<float> stack(std::size_t{2} * 40 * 70, 1);
  static std::vector<std::uint8_t> codes(33, 1);
  static std::vector<float> earlier(stack.size(), 0);
  const auto slices = [](float* values) {
    return std::map<std::string, Slice>{
        {"a", {{values, DType::float32, {}, {2, 40, 70}}, {2, 50, 70}, {0, 10, 0}}},
        {"b", {{codes.data(), DType::float8_e4m3fn, {}, {3, 11}}}}};
  };
  static const auto held =
      feed::Holdings::of(slices(stack.data()), {{"v", slices(earlier.data())}}).value();
  return *held;
}

bool run_question(const feed::Words& words) {
  const auto parcel = holdings().answer(words);
  if (!parcel) return false;
  // No byte of what the chunk held before may reach the peer.
  std::vector<std::byte> zeros(std::min<std::int64_t>((*parcel)->bytes(), 1 << 20));
  zeros.resize((*parcel)->align(std::ssize(zeros)));
  std::vector<std::byte> soiled(zeros.size(), std::byte{0x45});
  KVLANE_ASSERT((*parcel)->move(0, zeros, 0).value() == (*parcel)->move(0, soiled, 0).value());
  KVLANE_ASSERT(zeros == soiled);
  return true;
}

bool run_catalog(const feed::Words& words) {
  feed::Catalog catalog;
  Result<> merged = catalog.add(0, words);
  if (merged) merged = catalog.finish();
  if (!merged) {
    KVLANE_ASSERT(printable(merged.error().message) == merged.error().message);
    return false;
  }
  for (const feed::Tensor& tensor : catalog.tensors()) {
    std::int64_t elements = 0;
    for (const feed::Tensor::Piece& piece : tensor.pieces) {
      const std::int64_t own = feed::volume(piece.box);
      const feed::Box& slice = tensor.slices.at(piece.replicas.end() - 1).box;
      KVLANE_ASSERT(feed::volume(feed::overlap(piece.box, slice)) == own);
      elements += own;
    }
    KVLANE_ASSERT(elements == kvlane::weights::count_elements(tensor.shape));
  }
  return true;
}

bool run_words(std::string_view input) {
  if (input.empty()) return false;
  return (input[0] == 'c' ? run_catalog : run_question)(to_words(input.substr(1)));
}

std::vector<std::string> word_seeds() {
  using enum feed::Cut::Kind;
  feed::Words catalog;
  feed::Preface{"", "v"}.write(catalog);
  for (const feed::Box& box : {feed::Box{{0, 3}, {0, 8}}, {{2, 4}, {0, 5}}, {{3, 3}, {5, 3}}})
    feed::Entry{"w", DType::float8_e4m3fn, {6, 8}, box, feed::StoredScales()}.write(catalog);

  const feed::Box box{{1, 1}, {2, 33}, {4, 35}};
  feed::Words question;
  const auto ask = [&](std::int64_t slice, const feed::Cut& cut) {
    question.push_back(slice);
    cut.write(question);
  };
  ask(1, {.dtype = DType::float8_e4m3fnuz, .box = {{1, 2}, {0, 11}}});
  ask(0, {.kind = digest, .box = box});
  for (const auto kind : {quantize, maxima, by_given}) {
    ask(0, {0,
            kind,
            DType::float8_e4m3fn,
            kind == maxima,
            box,
            {32, 16},
            {3, 30},
            {9, 25},
            Granularity::block,
            false,
            std::vector<float>(kind == by_given ? 6 : 0, 1)});
  }
  ask(0, {.box = box, .room = 8});
  return {to_input('c', catalog), to_input('q', question)};
}

}  // namespace

Target weights() { return {"weights", run_words, word_seeds}; }

}  // namespace kvlane::fuzz
