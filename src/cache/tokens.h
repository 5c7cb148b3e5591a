// Which of a request's tokens a cache has: the last few, or every so many.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace kvlane {

inline constexpr std::int64_t kMaxTokens = std::int64_t{1} << 30;  // In a request, or a block.

struct TokenRange {
  // Those among the last `window`; or, if `chunked`, those from the last multiple of it on.
  [[nodiscard]] TokenRange last(std::int64_t window, bool chunked = false) const {
    return {std::max(begin, end - (chunked ? end % window : window)), end};
  }
  // With the tokens before them too, unless there are none or those may be skipped.
  [[nodiscard]] TokenRange unless_skipping(bool skips) const {
    return {skips || size() == 0 ? begin : 0, end};
  }
  // The pieces of that length which hold them.
  [[nodiscard]] TokenRange in_pieces(std::int64_t length) const {
    return {begin / length, size() == 0 ? begin / length : (end + length - 1) / length};
  }
  [[nodiscard]] std::int64_t size() const { return end - begin; }
  friend bool operator==(const TokenRange&, const TokenRange&) = default;

  std::int64_t begin = 0;
  std::int64_t end = 0;
};

// One rank's tokens under context parallelism, which deals them to `size` ranks in turns of
// `interleave`. A rank keeps its tokens without gaps, at their local positions.
struct Share {
  [[nodiscard]] bool has(std::int64_t token) const { return token / interleave % size == rank; }
  // How many of its tokens come before that one. For one that it has, that is the local position.
  [[nodiscard]] std::int64_t count_before(std::int64_t token) const {
    if (size == 1) return token;
    return token / round() * interleave +
           std::clamp<std::int64_t>(token % round() - rank * interleave, 0, interleave);
  }
  [[nodiscard]] TokenRange local(TokenRange tokens) const {
    return {count_before(tokens.begin), count_before(tokens.end)};
  }
  // Whether a request that is long enough has a token in both.
  [[nodiscard]] bool meets(const Share& other) const {
    const std::int64_t period = std::gcd(round(), other.round());
    const std::int64_t farthest = (rank + 1) * interleave - 1 - other.rank * other.interleave;
    return (farthest % period + period) % period < interleave + other.interleave - 1;
  }
  [[nodiscard]] std::int64_t round() const { return size * interleave; }
  friend auto operator<=>(const Share&, const Share&) = default;

  std::int64_t rank = 0;
  std::int64_t size = 1;
  std::int64_t interleave = 1;
};

}  // namespace kvlane
