#include "core/text.h"

#include <iconv.h>

#include <iterator>

#include <boost/locale/utf.hpp>

#include "core/error.h"

namespace kvlane {
namespace {

using Utf8 = boost::locale::utf::utf_traits<char>;

// The length of the well-formed UTF-8 sequence that `text` starts with, or 0.
std::size_t sequence_length(std::string_view text) {
  const auto* end = text.begin();
  const bool valid = boost::locale::utf::is_valid_codepoint(Utf8::decode(end, text.end()));
  return valid ? end - text.begin() : 0;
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
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv_t utf16 = iconv_open("UTF-8", "UTF-16");
  iconv(utf16, &from, &unread, &to, &room);
  iconv_close(utf16);
  // One byte may be left over, as when a shell has appended a line's end.
  return unread > 1 ? bytes : text.substr(0, text.size() - room);
}

void append_utf8(std::string& text, char32_t code) { Utf8::encode(code, std::back_inserter(text)); }

std::string replace_all(std::string text, std::string_view from, std::string_view to) {
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size()))
    text.replace(at, from.size(), to);
  return text;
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
