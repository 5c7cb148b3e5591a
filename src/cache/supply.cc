#include "cache/supply.h"

#include <algorithm>
#include <vector>

#include "core/error.h"

namespace kvlane {
namespace {

struct Supply {
  auto operator<=>(const Supply&) const = default;

  std::int64_t layer;
  std::int64_t plane;
  Share tokens;
  std::int64_t first_head;
  std::int64_t end_head;
};

// Takes from the front of `rest` what has the layer, plane and tokens of `wanted`.
Result<> take(std::span<const Supply>& rest, const Supply& wanted) {
  const auto missing = [&](std::string_view how_many, std::int64_t head) {
    return invalid(
        "{} head {} of layer {}{}; pass one for each prefill rank", how_many, head, wanted.layer,
        wanted.tokens.size == 1 ? "" : fmt::format(" for cp_rank {}", wanted.tokens.rank));
  };
  std::int64_t head = wanted.first_head;
  for (; !rest.empty(); rest = rest.subspan(1)) {
    const Supply& next = rest.front();
    if (next.layer != wanted.layer || next.plane != wanted.plane || next.tokens != wanted.tokens ||
        next.first_head > head)
      break;
    if (next.first_head < head) return missing("two tickets supply", next.first_head);
    head = next.end_head;
  }
  return head == wanted.end_head ? Result<>() : missing("no ticket supplies", head);
}

}  // namespace

Result<> check_coverage(const CacheDescription& decode, std::span<const Plan* const> plans) {
  std::vector<Supply> all;
  for (const Plan* plan : plans) {
    for (const Portion& portion : plan->portions) {
      for (std::int64_t p = portion.first_plane; p < portion.first_plane + portion.planes; ++p) {
        all.push_back({portion.layer, p, portion.from, portion.first_head,
                       portion.first_head + portion.heads});
      }
    }
  }
  std::ranges::sort(all);

  std::span<const Supply> rest = all;
  for (std::int64_t layer = decode.first_layer; layer < decode.end_layer(); ++layer) {
    for (std::int64_t p = 0; const PlaneDescription& plane : decode.layer(layer)) {
      const auto has_more = [&] {
        return !rest.empty() && rest[0].layer == layer && rest[0].plane == p;
      };
      const std::int64_t first = decode.first_head(plane);
      Share from = has_more() ? rest[0].tokens : Share();
      for (from.rank = 0; from.rank < from.size; ++from.rank) {
        if (from.meets(decode.share(plane)))
          KVLANE_TRY(take(rest, {layer, p, from, first, first + plane.heads}));
      }
      if (has_more())
        return invalid("the tickets' ranks deal the tokens of layer {} in different ways", layer);
      ++p;
    }
  }
  return {};
}

}  // namespace kvlane
