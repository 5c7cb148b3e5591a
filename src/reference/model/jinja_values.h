// Jinja's values, as JSON, with Python's operations on them. These throw Refusal.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

namespace kvlane::model::jinja {

using Json = nlohmann::json;

// It never leaves the template's own code.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};
[[noreturn]] void unsupported(std::string_view what);

inline constexpr std::size_t kMaxTextBytes = std::size_t{64} << 20;

inline Json undefined() { return Json::value_t::discarded; }
bool is_true(const Json& value);
std::string text_of(const Json& value);

Json item_of(const Json& value, const Json& key);
Json slice_of(const Json& list, const Json& start, const Json& stop, const Json& step);
Json apply_operator(std::string_view name, const Json& left, const Json& right);
bool passes_test(std::string_view name, const Json& value);
// A function, filter or method. The last two get their object as the first argument.
Json call(std::string_view name, const std::vector<Json>& arguments);

}  // namespace kvlane::model::jinja
