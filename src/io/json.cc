#include "io/json.h"

#include <cmath>
#include <unordered_set>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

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

enum class Author : std::uint8_t { program, person };

Result<Json> parse(std::string_view text, Author author) {
  const bool comments = author == Author::person;
  Checker checker(/*unique_keys=*/author == Author::program);
  if (!Json::sax_parse(text, &checker, Json::input_format_t::json, /*strict=*/true, comments))
    return Error{ErrorKind::corrupt, checker.problem};
  Json json = Json::parse(text, nullptr, /*allow_exceptions=*/true, comments);
  if (json.is_object()) return json;
  return fail(ErrorKind::corrupt, "it holds {}, not a JSON object", excerpt(json));
}

// Outside strings and comments, it finds what the parser has no option for: a trailing comma,
// Infinity and NaN. Each one's mark replaces it. The marks of the first two keep the parser's
// columns, and NaN's is negative, so that a setting which must be above zero refuses it.
constexpr std::string_view kNonstandard = R"((?xs)
  (?: " (?: [^"\\]++ | \\. )*+ "? | (?<comment> //[^\r\n]*+ | /\* .*? (?: \*/ | $ ) ) ) (*SKIP) (*FAIL)
  | , (?= (?: \s++ | (?>(?&comment)) )*+ [}\]] ) (*MARK: )
  | Infinity (*MARK:1.00e308)
  | NaN (*MARK:-9e307))";
constexpr double kInfinityMark = 1e308;
constexpr double kNanMark = -9e307;

Result<std::string> make_standard(std::string_view text) {
  const auto units = [](std::string_view of) { return reinterpret_cast<PCRE2_SPTR>(of.data()); };
  int error = 0;
  PCRE2_SIZE size = 0;
  static const pcre2_code* const pattern =
      pcre2_compile(units(kNonstandard), kNonstandard.size(), 0, &error, &size, nullptr);
  std::string standard(2 * text.size() + 1, '\0');
  size = standard.size();
  if (pcre2_substitute(pattern, units(text), text.size(), 0, PCRE2_SUBSTITUTE_GLOBAL, nullptr,
                       nullptr, units("$*MARK"), PCRE2_ZERO_TERMINATED,
                       reinterpret_cast<PCRE2_UCHAR*>(standard.data()), &size) < 0)
    return Error{ErrorKind::exhausted, "one of its strings or comments is too long"};
  standard.resize(size);
  return standard;
}

Error wrong_type(std::string_view what, const Json& value, std::string_view wanted) {
  if (value.is_null()) return invalid("{} is missing", what);
  return invalid("{} must be {}, not {}", what, wanted, excerpt(value));
}

}  // namespace

Result<Json> parse_object(std::string_view text) { return parse(text, Author::program); }

Result<Json> read_object(const FilePath& path) {
  KVLANE_ASSIGN(const File file, File::open(path));
  if (file.size() > kMaxJsonBytes) {
    return fail(ErrorKind::exhausted, "{}: it has {} bytes; the limit is {}", file.label(),
                file.size(), kMaxJsonBytes);
  }
  KVLANE_ASSIGN(std::string text, file.read_text(0, file.size()));
  KVLANE_ASSIGN(text, within(file.label(), make_standard(to_utf8(std::move(text)))));
  return within(file.label(), parse(text, Author::person));
}

std::string dump_for_python(const Json& value) {
  // No string holds a line's end, so only a number can match.
  std::string text = value.dump(2);
  text = replace_all(text, "1e+308\n", "Infinity\n");
  text = replace_all(text, "1e+308,\n", "Infinity,\n");
  text = replace_all(text, " -9e+307\n", " NaN\n");
  text = replace_all(text, " -9e+307,\n", " NaN,\n");
  return text + '\n';
}

const Json& field(const Json& object, std::string_view key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

std::string excerpt(const Json& value) {
  if (value == kNanMark) return "NaN";
  if (value == kInfinityMark) return "Infinity";
  if (value == -kInfinityMark) return "-Infinity";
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
  if (!value.is_number() || value <= 0 || value == kInfinityMark)
    return wrong_type(key, value, "a finite number above zero");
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
