#include "protocol/direct.h"

#include <algorithm>

#include "cache/direct_copy.h"
#include "core/error.h"
#include "core/text.h"

namespace kvlane::protocol {

Result<Path> parse_path(std::string_view text) {
  const auto* const found = std::ranges::find(kPathNames, text);
  if (found != kPathNames.end()) return static_cast<Path>(found - kPathNames.begin());
  return invalid(R"(path is {}, but must be "{}", "{}" or "{}")", quote(text), kPathNames[0],
                 kPathNames[1], kPathNames[2]);
}

DirectTerms DirectTerms::of(const DirectWish& prefill, const DirectWish& decode, bool same_host) {
  const bool forced = prefill.path == Path::direct || decode.path == Path::direct;
  if (prefill.path == Path::packed || decode.path == Path::packed) return {.forced = forced};
  return {same_host && prefill.mappable && decode.maps, prefill.reads && decode.reads, forced};
}

bool is_worth_reading(const Source& source, const Plan& plan, const LocalCache& decode) {
  return source.hardware && mean_run_bytes(plan, *source.cache, decode) >= kLongRunBytes;
}

}  // namespace kvlane::protocol
