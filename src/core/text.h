// Text that came from a user or a peer.
#pragma once

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "kvlane/result.h"

namespace kvlane {

inline constexpr std::size_t kMaxLabelBytes = 1024;

bool is_utf8(std::string_view text);

// Labels (request ids, model names, versions) are UTF-8 of at most kMaxLabelBytes.
Result<> check_label(std::string_view what, std::string_view label);

// One line of valid UTF-8: control characters and stray bytes become \xNN.
std::string printable(std::string_view text);

// Printable, in double quotes, and shortened if it is longer than any label.
std::string quote(std::string_view text);

// A text file's bytes without their byte-order mark, and converted if they are UTF-16.
std::string to_utf8(std::string bytes);
void append_utf8(std::string& text, char32_t code);

std::string replace_all(std::string text, std::string_view from, std::string_view to);

// As "32 KiB".
std::string format_bytes(std::int64_t bytes);

// The number that is all of `text`, if there is one and it fits.
template <class Integer>
std::optional<Integer> parse_integer(std::string_view text, int base = 10) {
  Integer value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, base);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

}  // namespace kvlane
