#include "reference/model/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <map>

#include "core/error.h"
#include "core/text.h"
#include "io/json.h"

namespace kvlane::model {
namespace {

// GPT-2's, which ByteLevel has built in.
constexpr std::string_view kByteLevelPattern =
    R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

const utf8proc_uint8_t* bytes_of(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

Result<std::shared_ptr<pcre2_code>> compile(std::string_view source, bool literal = false) {
  // PCRE2's \s has a character more than Unicode's white space, which the patterns mean.
  std::string pattern;
  for (std::size_t at = 0; at < source.size();) {
    const std::string_view next = source.substr(at, source[at] == '\\' && !literal ? 2 : 1);
    pattern += next == "\\s" ? "\\p{White_Space}" : next == "\\S" ? "\\P{White_Space}" : next;
    at += next.size();
  }
  int error = 0;
  std::size_t offset = 0;
  pcre2_code* code =
      pcre2_compile(bytes_of(pattern), pattern.size(),
                    PCRE2_UTF | (literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C),
                    &error, &offset, nullptr);
  if (code == nullptr)
    return fail(ErrorKind::unsupported, "the pattern {} can't be compiled", quote(source));
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  return std::shared_ptr<pcre2_code>(code, pcre2_code_free);
}

// The length of the character that `text` starts with if it is white space, or else 0.
std::size_t space_at(std::string_view text) {
  utf8proc_int32_t code = -1;
  const auto length = utf8proc_iterate(bytes_of(text), std::ssize(text), &code);
  const utf8proc_category_t category = utf8proc_category(code);
  const bool space = (code >= 9 && code <= 13) || code == 0x85 ||
                     (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
  return space ? length : 0;
}

// As utf8proc_map, whose time is quadratic in a run of combining marks.
std::string normalized(std::string_view text, utf8proc_option_t form) {
  std::vector<utf8proc_int32_t> codes;
  for (utf8proc_int32_t code = 0; !text.empty();) {
    const auto length = utf8proc_iterate(bytes_of(text), std::ssize(text), &code);
    text.remove_prefix(std::max<utf8proc_ssize_t>(1, length));
    std::array<utf8proc_int32_t, 32> parts{};  // Unicode's longest has 18.
    const auto count = utf8proc_decompose_char(length < 0 ? 0xFFFD : code, parts.data(),
                                               parts.size(), form, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  const auto rank = [](utf8proc_int32_t code) {
    return utf8proc_get_property(code)->combining_class;
  };
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end = std::ranges::find(run + 1, codes.end(), 0, rank);
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, rank);
    run = end;
  }
  codes.push_back(0);  // Room for the terminator.
  const auto bytes = utf8proc_reencode(codes.data(), std::ssize(codes) - 1, form);
  return {reinterpret_cast<const char*>(codes.data()), static_cast<std::size_t>(bytes)};
}

}  // namespace

std::size_t leading_space(std::string_view text) {
  std::size_t bytes = 0;
  while (const std::size_t more = space_at(text.substr(bytes))) bytes += more;
  return bytes;
}

std::size_t trailing_space(std::string_view text) {
  std::size_t end = text.size();
  while (end > 0) {
    std::size_t start = end - 1;
    while (start > 0 && (text[start] & 0xC0) == 0x80) --start;
    if (space_at(text.substr(start)) == 0) break;
    end = start;
  }
  return text.size() - end;
}

Result<> Splitter::add_normalizer(const Json& normalizer) {
  if (normalizer.is_null()) return {};
  static const std::map<std::string, int> forms{{"NFC", UTF8PROC_COMPOSE},
                                                {"NFD", UTF8PROC_DECOMPOSE},
                                                {"NFKC", UTF8PROC_COMPOSE | UTF8PROC_COMPAT},
                                                {"NFKD", UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT}};
  KVLANE_ASSIGN(const std::string type, get_text(normalizer, "type"));
  if (type == "Sequence") {
    for (const Json& inner : field(normalizer, "normalizers")) KVLANE_TRY(add_normalizer(inner));
    return {};
  }
  if (!forms.contains(type))
    return fail(ErrorKind::unsupported, "the normalizer {} is not supported", quote(type));
  forms_.push_back(forms.at(type));
  return {};
}

Result<> Splitter::add_step(const Json& step) {
  KVLANE_ASSIGN(const std::string type, get_text(step, "type", "none"));
  if (type == "Sequence") {
    for (const Json& inner : field(step, "pretokenizers")) KVLANE_TRY(add_step(inner));
    return {};
  }
  if (byte_level_)
    return fail(ErrorKind::unsupported, "a pre-tokenizer after ByteLevel is not supported");
  Step& added = steps_.emplace_back();
  if (type == "ByteLevel") {
    byte_level_ = true;
    KVLANE_ASSIGN(added.adds_space, get_flag(step, "add_prefix_space", true));
    KVLANE_ASSIGN(const bool splits, get_flag(step, "use_regex", true));
    if (!splits) return {};
    KVLANE_ASSIGN(added.pattern, compile(kByteLevelPattern));
  } else if (type == "Digits") {
    KVLANE_ASSIGN(const bool singly, get_flag(step, "individual_digits", false));
    KVLANE_ASSIGN(added.pattern, compile(singly ? "\\p{N}" : "\\p{N}+"));
  } else if (type == "Split") {
    KVLANE_ASSIGN(const std::string behavior, get_text(step, "behavior"));
    KVLANE_ASSIGN(const bool inverted, get_flag(step, "invert", false));
    added.keeps_gaps = behavior == "Isolated";
    if (!added.keeps_gaps && (behavior != "Removed" || !inverted))
      return fail(ErrorKind::unsupported, "a Split with the behavior {} is not supported",
                  quote(behavior));
    const bool literal = field(field(step, "pattern"), "Regex").is_null();
    KVLANE_ASSIGN(const std::string source,
                  get_text(field(step, "pattern"), literal ? "String" : "Regex"));
    KVLANE_ASSIGN(added.pattern, compile(source, literal));
  } else {
    return fail(ErrorKind::unsupported,
                "the pre-tokenizer {} is not supported; only byte-level BPE is", quote(type));
  }
  return {};
}

Result<Splitter> Splitter::parse(const Json& tokenizer) {
  Splitter splitter;
  KVLANE_TRY(splitter.add_step(field(tokenizer, "pre_tokenizer")));
  if (!splitter.byte_level_)
    return fail(ErrorKind::unsupported,
                "it has no ByteLevel pre-tokenizer; only byte-level BPE is supported");
  KVLANE_TRY(splitter.add_normalizer(field(tokenizer, "normalizer")));
  return splitter;
}

std::string Splitter::normalize(std::string_view text) const {
  std::string result(text);
  for (const int form : forms_)
    result = normalized(result, static_cast<utf8proc_option_t>(form | UTF8PROC_STABLE));
  return result;
}

Result<> Splitter::apply(const Step& step, std::string text, std::vector<std::string>& words) {
  if (step.adds_space && !text.starts_with(' ')) text.insert(text.begin(), ' ');
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  std::size_t at = 0;
  while (step.pattern && at < text.size()) {
    const int found = pcre2_match(step.pattern.get(), bytes_of(text), text.size(), at,
                                  PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), nullptr);
    if (found == PCRE2_ERROR_NOMATCH) break;
    if (found < 0)
      return fail(ErrorKind::exhausted, "the text is too much for the tokenizer's pattern");
    const std::size_t* range = pcre2_get_ovector_pointer(match.get());
    if (step.keeps_gaps && range[0] > at) words.push_back(text.substr(at, range[0] - at));
    words.push_back(text.substr(range[0], range[1] - range[0]));
    at = range[1];
  }
  if (step.keeps_gaps && at < text.size()) words.push_back(text.substr(at));
  return {};
}

Result<std::vector<std::string>> Splitter::split(std::string_view text) const {
  std::vector<std::string> words{std::string(text)};
  for (const Step& step : steps_) {
    for (std::string& word : std::exchange(words, {}))
      KVLANE_TRY(apply(step, std::move(word), words));
  }
  return words;
}

}  // namespace kvlane::model
