#include "cache/conversion.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/float_format.h"

namespace kvlane {
namespace {

using PortionScales = PlanScales::value_type;

PortionScales scales_of(const Portion& portion, ScaledCache cache) {
  PortionScales scales;
  for (std::int64_t p = portion.first_plane; p < portion.first_plane + portion.planes; ++p) {
    auto values = cache.scales.of(portion.layer - cache.description.first_layer, p);
    if (values.size() > 1) {
      const std::int64_t first =
          cache.description.first_head(cache.description.layer(portion.layer)[p]);
      values = values.subspan(portion.first_head - first, portion.heads);
    }
    scales.emplace_back(values.begin(), values.end());
  }
  return scales;
}

std::vector<Scaling> pair_up(const PortionScales& in, const PortionScales& out) {
  std::size_t heads = 1;
  for (std::size_t p = 0; p < in.size(); ++p)
    heads = std::max({heads, in[p].size(), out[p].size()});
  std::vector<Scaling> scalings;
  for (std::size_t p = 0; p < in.size(); ++p) {
    for (std::size_t h = 0; h < heads; ++h)
      scalings.push_back({in[p][h % in[p].size()], out[p][h % out[p].size()]});
  }
  return scalings;
}

// Rounding to more bits than the source has is not counted as a loss.
bool is_lossy(DType from, DType to, Scaling scaling) {
  const FloatFormat in = *float_format(from);
  const FloatFormat out = *float_format(to);
  const double ratio = double{scaling.multiplier} / scaling.divisor;
  int exponent = 0;
  const bool exact = std::frexp(ratio, &exponent) == 0.5;
  if (out.mantissa_bits < in.mantissa_bits + (exact ? 0 : 1)) return true;
  if (out.bias == float_format(DType::float32)->bias) return false;  // The arithmetic's own range.
  return in.max() * ratio > out.max() || in.value(1) * ratio < out.value(1);
}

std::string describe(DType from, DType to, Scaling scaling) {
  return fmt::format("{} with scale {} to {} with scale {}", name(from), scaling.multiplier,
                     name(to), scaling.divisor);
}

// Leaves `recoding` without scalings if no byte changes.
Result<> assess(const Portion& portion, const std::vector<PlaneDescription>& planes,
                Recoding& recoding, std::string& loss) {
  bool changes = false;
  const std::int64_t heads = std::ssize(recoding.scalings) / portion.planes;
  for (std::int64_t i = 0; i < std::ssize(recoding.scalings); ++i) {
    const Scaling scaling = recoding.scalings[i];
    if (recoding.from == recoding.to && scaling.multiplier == scaling.divisor) continue;
    changes = true;
    const std::int64_t plane = portion.first_plane + i / heads;
    if (!planes[plane].is_convertible()) {
      return fail(ErrorKind::mismatch,
                  "layer {}: plane {}: scale is {} there and {} here; a packed or integer plane "
                  "can't be rescaled",
                  portion.layer, plane, scaling.multiplier, scaling.divisor);
    }
    if (loss.empty() && is_lossy(recoding.from, recoding.to, scaling)) {
      loss = fmt::format("layer {}: plane {}: {}", portion.layer, plane,
                         describe(recoding.from, recoding.to, scaling));
    }
  }
  if (!changes) recoding.scalings.clear();
  return {};
}

void drop_if_idle(Conversion& conversion) {
  if (std::ranges::all_of(conversion, [](const Recoding& r) { return r.scalings.empty(); }))
    conversion.clear();
}

}  // namespace

PlanScales scales_of(const Plan& plan, ScaledCache cache) {
  PlanScales scales;
  for (const Portion& portion : plan.portions) scales.push_back(scales_of(portion, cache));
  return scales;
}

Result<> check_plan_scales(const Plan& plan, const PlanScales& scales) {
  if (scales.size() != plan.portions.size()) return invalid("they don't match the plan's portions");
  for (std::size_t i = 0; i < scales.size(); ++i) {
    if (std::ssize(scales[i]) != plan.portions[i].planes)
      return invalid("they don't match a portion's planes");
    for (const auto& values : scales[i]) KVLANE_TRY(check_scale(values, plan.portions[i].heads));
  }
  return {};
}

Conversion convert_on_prefill(const Plan& plan, ScaledCache prefill, const PlanScales& decode) {
  if (!plan.narrows(prefill.description)) return {};
  Conversion conversion;
  for (std::size_t i = 0; i < plan.portions.size(); ++i) {
    const Portion& portion = plan.portions[i];
    Recoding& recoding = conversion.emplace_back();
    recoding.from = portion.plane_in(prefill.description).dtype;
    recoding.to = portion.dtype;
    if (recoding.from == recoding.to) continue;
    recoding.scalings = pair_up(scales_of(portion, prefill),
                                decode.empty() ? PortionScales(portion.planes, {1.0F}) : decode[i]);
  }
  return conversion;
}

Result<DecodeConversion> convert_on_decode(const Plan& plan, ScaledCache prefill,
                                           ScaledCache decode) {
  DecodeConversion result;
  const bool unscaled = prefill.scales.id == 0 && decode.scales.id == 0;
  result.conversion.reserve(plan.portions.size());
  for (const Portion& portion : plan.portions) {
    Recoding& recoding = result.conversion.emplace_back();
    recoding.from = portion.plane_in(prefill.description).dtype;
    recoding.to = portion.plane_in(decode.description).dtype;
    if (unscaled && recoding.from == recoding.to) continue;
    recoding.scalings = pair_up(scales_of(portion, prefill), scales_of(portion, decode));
    KVLANE_TRY(assess(portion, decode.description.layer(portion.layer), recoding, result.loss));
    if (portion.dtype != recoding.from) recoding.scalings.clear();
  }
  drop_if_idle(result.conversion);
  return result;
}

}  // namespace kvlane
