#include "core/text.h"

#include <bit>

#include "core/error.h"

namespace kvlane {
namespace {

// The length of the well-formed UTF-8 sequence that `text` starts with, or 0.
std::size_t sequence_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length == 0) return 1;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  char32_t code = lead & (0x7FU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xC0) != 0x80) return 0;
    code = code << 6 | (next & 0x3F);
  }
  const char32_t least = length == 2 ? 0x80 : 1U << (5 * length - 4);
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code < least || code > 0x10FFFF || surrogate ? 0 : length;
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const std::size_t length = sequence_length(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

Result<> check_label(std::string_view what, std::string_view label) {
  if (label.size() > kMaxLabelBytes) {
    return invalid("{} has {} bytes; the limit is {}", what, label.size(), kMaxLabelBytes);
  }
  if (!is_utf8(label)) return invalid("{} {} is not UTF-8", what, quote(label));
  return {};
}

std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const auto byte = static_cast<unsigned char>(text.front());
    const std::size_t length = sequence_length(text);
    if (length == 0 || byte < 0x20 || byte == 0x7F) {
      out += fmt::format("\\x{:02x}", byte);
      text.remove_prefix(1);
    } else {
      out += text.substr(0, length);
      text.remove_prefix(length);
    }
  }
  return out;
}

std::string quote(std::string_view text) {
  return fmt::format("\"{}{}\"", printable(text.substr(0, kMaxLabelBytes)),
                     text.size() > kMaxLabelBytes ? "..." : "");
}

std::string to_utf8(std::string bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return bytes.substr(3);
  if (!bytes.starts_with("\xFF\xFE") && !bytes.starts_with("\xFE\xFF")) return bytes;
  const std::size_t low = bytes.starts_with("\xFF") ? 0 : 1;
  const auto unit = [&](std::size_t at) -> char32_t {
    if (at + 1 >= bytes.size()) return 0;
    return static_cast<std::uint8_t>(bytes[at + low]) |
           static_cast<std::uint8_t>(bytes[at + 1 - low]) << 8;
  };
  std::string text;
  for (std::size_t at = 2; at + 1 < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if (code >> 10 == 0x36 && unit(at + 2) >> 10 == 0x37) {  // A surrogate pair.
      at += 2;
      code = 0x10000 + ((code & 0x3FF) << 10 | (unit(at) & 0x3FF));
    }
    append_utf8(text, code);
  }
  return text;
}

void append_utf8(std::string& text, char32_t code) {
  const int trailing = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  const unsigned lead = trailing == 0 ? 0 : 0xFF80U >> trailing;
  text += static_cast<char>(lead | code >> (6 * trailing));
  for (int i = trailing; i-- > 0;) text += static_cast<char>(0x80 | (code >> (6 * i) & 0x3F));
}

std::string format_bytes(std::int64_t bytes) {
  auto amount = static_cast<double>(bytes);
  for (const char* unit : {"B", "KiB", "MiB", "GiB"}) {
    if (amount < 1024) return fmt::format("{:.4g} {}", amount, unit);
    amount /= 1024;
  }
  return fmt::format("{:.4g} TiB", amount);
}

}  // namespace kvlane
