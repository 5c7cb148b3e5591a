#include "reference/model/jinja_values.h"

#include <algorithm>
#include <cstdint>

#include <fmt/core.h>

#include "core/text.h"
#include "reference/model/splitter.h"

namespace kvlane::model::jinja {
namespace {

const std::string& string_of(const Json& value) {
  if (!value.is_string()) unsupported(fmt::format("{} in place of a string", value.type_name()));
  return value.get_ref<const std::string&>();
}

// Small enough that no sum or difference overflows.
std::int64_t integer_of(const Json& value) {
  if (!value.is_number_integer() || std::abs(value.get<double>()) > 1e9)
    unsupported(fmt::format("{} in place of a small integer", value.type_name()));
  return value.get<std::int64_t>();
}

bool contains(const Json& whole, const Json& part) {
  if (whole.is_string()) return string_of(whole).find(string_of(part)) != std::string::npos;
  if (whole.is_object()) return whole.contains(string_of(part));
  return whole.is_array() && std::ranges::count(whole.get_ref<const Json::array_t&>(), part) != 0;
}

Json join(const Json& left, const Json& right) {
  if (left.is_number()) return integer_of(left) + integer_of(right);
  if (string_of(left).size() + string_of(right).size() > kMaxTextBytes)
    unsupported("so long a text");
  return string_of(left) + string_of(right);
}

// Python's white space also has the four separators from 0x1C on.
std::string strip(std::string_view text, const Json& characters, bool left, bool right) {
  const std::string set = characters.is_string() ? string_of(characters) : "\x1C\x1D\x1E\x1F";
  if (std::ranges::any_of(set, [](char c) { return (c & 0x80) != 0; }))
    unsupported("strip beyond ASCII");
  for (std::size_t before = 0; before != text.size();) {
    before = text.size();
    if (left) text.remove_prefix(std::min(text.size(), text.find_first_not_of(set)));
    if (right) text = text.substr(0, text.find_last_not_of(set) + 1);
    if (left && !characters.is_string()) text.remove_prefix(leading_space(text));
    if (right && !characters.is_string()) text.remove_suffix(trailing_space(text));
  }
  return std::string(text);
}

Json split(std::string_view text, const std::string& separator) {
  if (separator.empty()) unsupported("an empty separator");
  Json parts = Json::array();
  for (std::size_t at = 0; (at = text.find(separator)) != std::string_view::npos;
       text.remove_prefix(at + separator.size())) {
    parts.push_back(text.substr(0, at));
  }
  parts.push_back(text);
  return parts;
}

Json range(const std::vector<Json>& bounds) {
  const std::int64_t step = bounds.size() > 2 ? integer_of(bounds[2]) : 1;
  const std::int64_t stop = integer_of(bounds[bounds.size() > 1 ? 1 : 0]);
  Json numbers = Json::array();
  for (std::int64_t at = bounds.size() > 1 ? integer_of(bounds[0]) : 0;
       step > 0 ? at < stop : at > stop; at += step) {
    if (numbers.size() == 8192) unsupported("so long a range");
    numbers.push_back(at);
  }
  return numbers;
}

}  // namespace

void unsupported(std::string_view what) {
  throw Refusal(fmt::format("{} is not supported", printable(what)));
}

bool is_true(const Json& value) {
  if (value.is_string()) return !string_of(value).empty();
  return !value.is_discarded() && !value.empty() && value != false && value != 0;
}

std::string text_of(const Json& value) {
  if (value.is_discarded()) return "";
  if (value.is_null()) return "None";
  if (value.is_boolean()) return is_true(value) ? "True" : "False";
  return value.is_number_integer() ? value.dump() : string_of(value);
}

Json item_of(const Json& value, const Json& key) {
  if (value.is_discarded()) unsupported("a part of something undefined");
  if (key.is_string()) return value.contains(string_of(key)) ? value[string_of(key)] : undefined();
  if (!value.is_array()) unsupported(fmt::format("an index into {}", value.type_name()));
  const std::int64_t index = integer_of(key) + (integer_of(key) < 0 ? std::ssize(value) : 0);
  return index >= 0 && index < std::ssize(value) ? value[index] : undefined();
}

Json slice_of(const Json& list, const Json& start, const Json& stop, const Json& step) {
  const std::int64_t by = step.is_null() ? 1 : integer_of(step);
  if (!list.is_array() || by == 0) unsupported(fmt::format("that slice of {}", list.type_name()));
  const std::int64_t least = by > 0 ? 0 : -1;
  const std::int64_t most = std::ssize(list) + least;
  const auto bound = [&](const Json& given, std::int64_t fallback) {
    if (given.is_null()) return fallback;
    return std::clamp(integer_of(given) + (integer_of(given) < 0 ? std::ssize(list) : 0), least,
                      most);
  };
  Json slice = Json::array();
  for (const Json& index :
       range({bound(start, by > 0 ? least : most), bound(stop, by > 0 ? most : least), by}))
    slice.push_back(list[index.get<std::size_t>()]);
  return slice;
}

Json apply_operator(std::string_view name, const Json& left, const Json& right) {
  const bool equal = left.is_discarded() ? right.is_discarded() : left == right;
  if (name == "==" || name == "!=") return equal == (name == "==");
  if (name == "in") return contains(right, left);
  if (name == "+") return join(left, right);
  if (name == "~") return join(text_of(left), text_of(right));
  const std::int64_t a = integer_of(left);
  const std::int64_t b = integer_of(right);
  if (name == "-") return a - b;
  if (name == "%" && b > 0) return (a % b + b) % b;
  if (name == "%") unsupported("that remainder");
  return (name[0] == '<' ? a < b : a > b) || (name.ends_with('=') && equal);
}

bool passes_test(std::string_view name, const Json& value) {
  if (name == "defined" || name == "undefined")
    return value.is_discarded() == (name == "undefined");
  if (name == "true" || name == "false")
    return value.is_boolean() && is_true(value) == (name == "true");
  if (name == "none") return value.is_null();
  if (name == "string") return value.is_string();
  if (name == "mapping") return value.is_object();
  if (name == "iterable") return value.is_string() || value.is_structured() || value.is_discarded();
  unsupported(fmt::format("the test {}", name));
}

Json call(std::string_view name, const std::vector<Json>& arguments) {
  if (arguments.empty()) unsupported(name);
  const Json& self = arguments[0];
  const Json other = arguments.size() > 1 ? arguments[1] : Json();
  if (name == "range") return range(arguments);
  if (name == "raise_exception") throw Refusal(printable(text_of(self)));
  if (arguments.size() > 2) unsupported(fmt::format("{} with so many arguments", name));
  if (name == "length" && self.is_string())
    return std::ranges::count_if(string_of(self), [](char c) { return (c & 0xC0) != 0x80; });
  if (name == "length" && self.is_structured()) return self.size();
  if (name == "default") return self.is_discarded() ? other : self;
  if (name == "get" && self.is_object()) return self.value(string_of(other), Json());
  if (name == "trim" || name == "strip" || name == "lstrip" || name == "rstrip")
    return strip(text_of(self), other, name != "rstrip", name != "lstrip");
  if (name == "startswith") return string_of(self).starts_with(string_of(other));
  if (name == "endswith") return string_of(self).ends_with(string_of(other));
  if (name == "split") return split(string_of(self), string_of(other));
  unsupported(name);
}

}  // namespace kvlane::model::jinja
