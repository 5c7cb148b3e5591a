// Catalogs and questions are lists of whole numbers, here called words.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "feed/box.h"

namespace kvlane::feed {

using Words = std::vector<std::int64_t>;

// No tensor has more elements, so no size that follows from a peer's words overflows.
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 48;

void put_text(Words& words, std::string_view text);
void put_box(Words& words, const Box& box);

// Takes words off the front. After one that is missing or out of range, all are at their least.
class WordReader {
 public:
  explicit WordReader(std::span<const std::int64_t> words) : rest_(words) {}

  [[nodiscard]] bool ok() const { return ok_; }
  [[nodiscard]] bool has_more() const { return ok_ && !rest_.empty(); }
  void require(bool condition) { ok_ = ok_ && condition; }

  std::int64_t number(std::int64_t least, std::int64_t most);
  bool flag() { return number(0, 1) != 0; }
  template <class Enum>
  Enum one_up_to(Enum last) {
    return static_cast<Enum>(number(0, static_cast<std::int64_t>(last)));
  }
  std::string text();  // A label.
  // Not empty, and within a tensor of that shape.
  Box box_in(const Shape& shape);

 private:
  std::span<const std::int64_t> rest_;
  bool ok_ = true;
};

}  // namespace kvlane::feed
