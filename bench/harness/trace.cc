#include "bench/harness/trace.h"

#include <algorithm>
#include <sstream>
#include <unordered_set>

#include "core/error.h"
#include "core/text.h"
#include "io/json.h"

namespace kvlane::harness {
namespace {

constexpr std::int64_t kTokensOfAHash = 512;

struct Line {
  TraceRequest request;
  std::vector<std::int64_t> hashes;
};

Result<Line> parse_line(std::string_view text) {
  KVLANE_ASSIGN(const Json object, parse_object(text));
  const Json& milliseconds = field(object, "timestamp");
  if (!milliseconds.is_number())
    return invalid("timestamp is {}, but must be milliseconds", excerpt(milliseconds));
  Line line{{.seconds = milliseconds.get<double>() / 1000}, {}};
  KVLANE_ASSIGN(line.request.tokens, get_integer(object, "input_length", 1, 1 << 30));
  KVLANE_ASSIGN(line.hashes, get_integers(object, "hash_ids", INT64_MIN, INT64_MAX));
  return line;
}

}  // namespace

Result<std::vector<TraceRequest>> parse_trace(std::string bytes, std::string_view name) {
  std::istringstream in(to_utf8(std::move(bytes)));
  std::vector<Line> lines;
  std::int64_t number = 0;
  for (std::string text; std::getline(in, text);) {
    ++number;
    if (text.find_first_not_of(" \t\r") == std::string::npos) continue;
    KVLANE_ASSIGN(Line line,
                  within(fmt::format("{}, line {}", printable(name), number), parse_line(text)));
    lines.push_back(std::move(line));
  }
  if (lines.empty()) return invalid("{} holds no request", printable(name));
  std::ranges::stable_sort(lines, {}, [](const Line& line) { return line.request.seconds; });

  std::vector<TraceRequest> requests;
  std::unordered_set<std::int64_t> seen;
  for (auto& [request, hashes] : lines) {
    const auto fresh = std::ranges::find_if(hashes, [&](auto id) { return !seen.contains(id); });
    request.cached_tokens = std::min(request.tokens, (fresh - hashes.begin()) * kTokensOfAHash);
    seen.insert(hashes.begin(), hashes.end());
    requests.push_back(request);
  }
  return requests;
}

}  // namespace kvlane::harness
