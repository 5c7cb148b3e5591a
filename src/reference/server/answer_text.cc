#include "reference/server/answer_text.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "core/text.h"

namespace kvlane::server {
namespace {

// How many of the bytes are, or could yet become, one character; and how many that takes.
std::pair<std::size_t, std::size_t> measure(std::string_view bytes) {
  const auto length = static_cast<std::size_t>(
      std::clamp(std::countl_one(static_cast<std::uint8_t>(bytes[0])), 1, 4));
  std::size_t good = 0;
  for (; good < std::min(length, bytes.size()); ++good) {
    const auto completes = [&](char filler) {
      return is_utf8(std::string(bytes.substr(0, good + 1)) +
                     std::string(length - good - 1, filler));
    };
    if (!completes('\x80') && !completes('\xBF')) break;
  }
  return {good, length};
}

}  // namespace

std::string AnswerText::add(std::string_view bytes) {
  bytes_ += bytes;
  return release(/*all=*/false);
}

std::string AnswerText::flush() { return release(/*all=*/true); }

std::string AnswerText::release(bool all) {
  if (stopped_) return "";
  while (!bytes_.empty()) {
    const auto [good, length] = measure(bytes_);
    if (good < length && good == bytes_.size() && !all) break;
    text_ += good == length ? bytes_.substr(0, length) : "\xEF\xBF\xBD";
    ++characters_;
    bytes_.erase(0, std::max<std::size_t>(1, good));
  }
  std::size_t stop_at = std::string::npos;
  std::size_t certain = text_.size();
  for (const std::string& stop : stops_) {
    stop_at = std::min(stop_at, text_.find(stop));
    for (std::size_t at = text_.size() - std::min(text_.size(), stop.size()); !all && at < certain;
         ++at) {
      if (stop.starts_with(std::string_view(text_).substr(at))) certain = at;
    }
  }
  stopped_ = stop_at != std::string::npos;
  std::string released = text_.substr(0, stopped_ ? stop_at : certain);
  text_.erase(0, certain);
  return released;
}

}  // namespace kvlane::server
