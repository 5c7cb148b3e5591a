#include "protocol/direct.h"

#include "cache/direct_copy.h"
#include "core/error.h"
#include "core/text.h"

namespace kvlane::protocol {

Result<Path> parse_path(std::string_view text) {
  if (text == "auto") return Path::automatic;
  if (text == "packed") return Path::packed;
  if (text == "direct") return Path::direct;
  return invalid(R"(path is {}, but must be "auto", "packed" or "direct")", quote(text));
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
