#include "weights/read/warnings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/log.h"
#include "core/text.h"

namespace kvlane::weights {

void Warnings::add(std::string_view reason, std::string_view name) {
  constexpr std::size_t kMostNames = 16;
  Named& named = reasons_[reason];
  if (named.first.size() < kMostNames) {
    named.first.push_back(quote(name));
  } else {
    ++named.more;
  }
}

void Warnings::log() const {
  for (const auto& [reason, named] : reasons_) {
    kvlane::log(LogLevel::warning, "{}: {}{}", reason, fmt::join(named.first, ", "),
                named.more == 0 ? "" : fmt::format(" and {} more", named.more));
  }
}

}  // namespace kvlane::weights
