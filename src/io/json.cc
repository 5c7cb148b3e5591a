#include "io/json.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "core/error.h"
#include "core/text.h"

namespace kvlane {
namespace {

constexpr std::size_t kMaxDepth = 64;

// A pass before the document is built, which would hide a repeated key and recurse without limit.
class Checker final : public nlohmann::json_sax<Json> {
 public:
  explicit Checker(bool unique_keys) : unique_keys_(unique_keys) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(std::size_t /*size*/) override { return enter(); }
  bool start_array(std::size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(string_t& key) override {
    if (unique_keys_ && !keys_.back().insert(key).second) {
      problem = fmt::format("{} is repeated", quote(key));
    }
    return problem.empty();
  }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    std::string_view text = error.what();
    text.remove_prefix(text.find("] ") + 2);
    problem = fmt::format("it is not JSON: {}", printable(text.substr(0, 200)));
    return false;
  }

  std::string problem;

 private:
  bool enter() {
    keys_.emplace_back();
    if (keys_.size() > kMaxDepth) problem = fmt::format("it nests more than {} deep", kMaxDepth);
    return problem.empty();
  }
  bool leave() {
    keys_.pop_back();
    return true;
  }

  bool unique_keys_;
  std::vector<std::unordered_set<std::string>> keys_;
};

Result<Json> parse(std::string_view text, bool unique_keys) {
  Checker checker(unique_keys);
  if (!Json::sax_parse(text, &checker)) return Error{ErrorKind::corrupt, checker.problem};
  Json json = Json::parse(text);
  if (json.is_object()) return json;
  return fail(ErrorKind::corrupt, "it holds {}, not a JSON object", excerpt(json));
}

// The length of the string or comment that `text` starts with, or else 1.
std::size_t token_length(std::string_view text) {
  if (text.starts_with("//")) return std::min(text.find('\n'), text.size());
  if (text.starts_with("/*") && text.find("*/", 2) != std::string_view::npos) {
    return text.find("*/", 2) + 2;
  }
  if (text[0] != '"') return 1;
  std::size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

// Keeps every line and column in its place, for the parser's messages.
void make_standard(std::string& text) {
  std::size_t last = 0;  // The latest token that is neither space nor comment.
  for (std::size_t at = 0; at < text.size();) {
    const std::string_view rest = std::string_view(text).substr(at);
    const std::size_t length = token_length(rest);
    const auto begin = text.begin() + static_cast<std::ptrdiff_t>(at);
    if (rest[0] == '/' && length > 1) {
      std::replace_if(begin, begin + length, [](char c) { return c != '\n'; }, ' ');
    }
    if (rest.starts_with("Infinity")) text.replace(at, 8, "1.00e308");
    if (rest.starts_with("NaN")) text.replace(at, 3, "0.0");
    if ((rest[0] == '}' || rest[0] == ']') && text[last] == ',') text[last] = ' ';
    if (static_cast<std::uint8_t>(rest[0]) > ' ') last = at;
    at += length;
  }
}

Error wrong_type(std::string_view what, const Json& value, std::string_view wanted) {
  if (value.is_null()) return invalid("{} is missing", what);
  return invalid("{} must be {}, not {}", what, wanted, excerpt(value));
}

}  // namespace

Result<Json> parse_object(std::string_view text) { return parse(text, /*unique_keys=*/true); }

Result<Json> read_object(const FilePath& path) {
  KVLANE_ASSIGN(const File file, File::open(path));
  if (file.size() > kMaxJsonBytes) {
    return fail(ErrorKind::exhausted, "{}: it has {} bytes; the limit is {}", file.label(),
                file.size(), kMaxJsonBytes);
  }
  KVLANE_ASSIGN(std::string text, file.read_text(0, file.size()));
  text = to_utf8(std::move(text));
  make_standard(text);
  return within(file.label(), parse(text, /*unique_keys=*/false));
}

const Json& field(const Json& object, std::string_view key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

std::string excerpt(const Json& value) {
  constexpr std::size_t kMost = 80;
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return printable(text.substr(0, kMost)) + (text.size() > kMost ? "..." : "");
}

Result<std::int64_t> to_integer(const Json& value, std::string_view what, std::int64_t least,
                                std::int64_t most) {
  // Some tools write every number as 4096.0. No limit here is beyond a double's integers.
  const double number = value.is_number() ? value.get<double>() : std::nan("");
  if (number != std::floor(number)) return wrong_type(what, value, "an integer");
  if (number < static_cast<double>(least) || number > static_cast<double>(most)) {
    return invalid("{} is {}; it must be from {} to {}", what, excerpt(value), least, most);
  }
  return static_cast<std::int64_t>(number);
}

Result<std::int64_t> get_integer(const Json& object, std::string_view key, std::int64_t least,
                                 std::int64_t most, std::optional<std::int64_t> fallback) {
  const Json& value = field(object, key);
  if (value.is_null() && fallback) return *fallback;
  return to_integer(value, key, least, most);
}

Result<double> get_positive(const Json& object, std::string_view key,
                            std::optional<double> fallback) {
  const Json& value = field(object, key);
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_number() || value <= 0) return wrong_type(key, value, "a number above zero");
  return value.get<double>();
}

Result<bool> get_flag(const Json& object, std::string_view key, bool fallback) {
  const Json& value = field(object, key);
  if (value.is_null()) return fallback;
  if (value == 0 || value == 1) return value == 1;
  if (!value.is_boolean()) return wrong_type(key, value, "true or false");
  return value.get<bool>();
}

Result<std::string> get_text(const Json& object, std::string_view key,
                             std::optional<std::string_view> fallback) {
  const Json& value = field(object, key);
  if (value.is_null() && fallback) return std::string(*fallback);
  if (!value.is_string()) return wrong_type(key, value, "a string");
  return value.get<std::string>();
}

Result<std::vector<std::string>> get_texts(const Json& object, std::string_view key) {
  const Json& list = field(object, key);
  std::vector<std::string> texts;
  for (const Json& item : list) {
    if (!item.is_string() || list.is_object()) return wrong_type(key, list, "a list of strings");
    texts.push_back(item.get<std::string>());
  }
  return texts;
}

Result<std::vector<std::int64_t>> get_integers(const Json& object, std::string_view key,
                                               std::int64_t least, std::int64_t most) {
  const Json& list = field(object, key);
  if (!list.is_null() && !list.is_array()) return wrong_type(key, list, "a list of integers");
  std::vector<std::int64_t> numbers;
  for (const Json& item : list) {
    KVLANE_ASSIGN(numbers.emplace_back(),
                  to_integer(item, fmt::format("an entry of {}", key), least, most));
  }
  return numbers;
}

}  // namespace kvlane
