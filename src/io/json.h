// JSON, and typed access to an object's keys. A key that is null counts as absent.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "io/file.h"
#include "kvlane/result.h"

namespace kvlane {

using Json = nlohmann::json;

inline constexpr std::int64_t kMaxJsonBytes = 100'000'000;  // As the safetensors format has it.

// An object that a program wrote. A repeated key is an error.
Result<Json> parse_object(std::string_view text);

// An object as people and Python save one: with a byte-order mark, as UTF-16, with comments,
// trailing commas, Infinity or NaN. Of a repeated key, the last counts.
Result<Json> read_object(const FilePath& path);

// Indented, and with Infinity and NaN wherever read_object found them.
std::string dump_for_python(const Json& value);

// Null if `object` has no such key, or is no object.
const Json& field(const Json& object, std::string_view key);

// Short and printable, for messages.
std::string excerpt(const Json& value);

Result<std::int64_t> to_integer(const Json& value, std::string_view what, std::int64_t least,
                                std::int64_t most);

// These take `fallback` for an absent key; without one, that is an error.
Result<std::int64_t> get_integer(const Json& object, std::string_view key, std::int64_t least,
                                 std::int64_t most, std::optional<std::int64_t> fallback = {});
Result<double> get_positive(const Json& object, std::string_view key,
                            std::optional<double> fallback = {});
Result<bool> get_flag(const Json& object, std::string_view key, bool fallback);
Result<std::string> get_text(const Json& object, std::string_view key,
                             std::optional<std::string_view> fallback = {});
// Empty if absent. A lone string counts as a list of one.
Result<std::vector<std::string>> get_texts(const Json& object, std::string_view key);
Result<std::vector<std::int64_t>> get_integers(const Json& object, std::string_view key,
                                               std::int64_t least, std::int64_t most);

}  // namespace kvlane
