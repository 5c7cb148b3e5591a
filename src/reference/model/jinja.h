// The part of Jinja that ChatML templates use, set up as transformers has it. Whatever else a
// template needs is refused by name, so a prompt is either exact or not made.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

#include "kvlane/result.h"

namespace kvlane::model::jinja {

// Takes an object of variables.
using Template = std::function<Result<std::string>(const nlohmann::json&)>;

Result<Template> compile(std::string_view source);

}  // namespace kvlane::model::jinja
