#include "protocol/channel.h"

#include <algorithm>

#include <fmt/format.h>

#include "cache/direct_copy.h"
#include "core/error.h"
#include "core/text.h"

namespace kvlane::protocol {
namespace {

// Decode's favourite among those that prefill has too.
Result<std::string> common_transport(const Hello& prefill, const Hello& decode) {
  const auto found = std::ranges::find_first_of(decode.transports, prefill.transports);
  if (found != decode.transports.end()) return *found;
  return fail(
      ErrorKind::mismatch,
      R"(no transport in common: it is {} there and {} here; set the same on both, or "auto")",
      quote(fmt::format("{}", fmt::join(prefill.transports, ", "))),
      quote(fmt::format("{}", fmt::join(decode.transports, ", "))));
}

}  // namespace

Result<Path> parse_path(std::string_view text) {
  const auto* const found = std::ranges::find(kPathNames, text);
  if (found != kPathNames.end()) return static_cast<Path>(found - kPathNames.begin());
  return invalid(R"(path is {}, but must be "{}", "{}" or "{}")", quote(text), kPathNames[0],
                 kPathNames[1], kPathNames[2]);
}

ChannelTerms choose_channel(const Hello& prefill, const Hello& decode) {
  const DirectWish& gives = prefill.direct;
  const DirectWish& takes = decode.direct;
  const Capacity& from = prefill.capacity;
  const Capacity& to = decode.capacity;
  const bool stated = from.slot_bytes != 0 && to.slot_bytes != 0;

  ChannelTerms terms{.transport = common_transport(prefill, decode)};
  terms.same_host = !decode.locality.empty() && prefill.locality == decode.locality;
  terms.labelled = stated && (from.gpu || to.gpu);
  terms.device_ring = stated && terms.same_host && from.gpu && to.gpu;
  terms.forced = gives.path == Path::direct || takes.path == Path::direct;
  if (gives.path != Path::packed && takes.path != Path::packed) {
    terms.read = gives.reads && takes.reads;
    terms.map = terms.device_ring ? gives.exports || terms.read
                                  : terms.same_host && gives.mappable && takes.maps;
  }
  if (!stated) return terms;

  terms.heals = true;
  terms.window = std::min(from.window, to.window);
  // Between two CPUs a chunk stays small, so that it stays in their caches.
  if (terms.labelled) terms.slot_bytes = std::min(from.slot_bytes, to.slot_bytes);
  // One launch fills a GPU, and one mapping serves the thread pool.
  if (terms.map || (terms.same_host && terms.labelled)) return terms;
  terms.cards = std::min(from.cards, to.cards);
  terms.links = std::min({terms.cards * std::max(from.lanes_per_card, to.lanes_per_card),
                          from.most_links, to.most_links});
  return terms;
}

bool is_worth_reading(const Source& source, const Plan& plan, const LocalCache& decode) {
  return source.hardware && mean_run_bytes(plan, *source.cache, decode) >= kLongRunBytes;
}

PullPath choose_path(const ChannelTerms& terms, const Result<Source>& source, bool worth_reading,
                     bool converts) {
  const auto packed = [&](const std::string& why) {
    return PullPath{.why_not = terms.forced || terms.map ? why : ""};
  };
  if (!terms.direct())
    return packed("both sides must set allow_direct, and neither the packed path");
  if (!source) return packed(source.error().message);
  if (source->mapped) return {.direct = true};
  if (converts) return packed("a link's reads can't convert a dtype or a scale");
  return {.direct = terms.forced || worth_reading};
}

}  // namespace kvlane::protocol
