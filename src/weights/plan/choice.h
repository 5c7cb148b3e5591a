#pragma once

#include <algorithm>
#include <span>
#include <string_view>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::weights {

// The enumerator whose name is `text`.
template <class Enum>
Result<Enum> choose(std::string_view what, std::string_view text,
                    std::span<const std::string_view> names) {
  const auto found = std::ranges::find(names, text);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  return fail(ErrorKind::unsupported, "{} {} is not supported; use one of {}", what, quote(text),
              fmt::join(names, ", "));
}

}  // namespace kvlane::weights
