#include "feed/places.h"

#include <utility>

#include "core/error.h"
#include "weights/plan/config.h"

namespace kvlane::feed {
namespace {

Result<weights::Route> route_by_name(const weights::Blueprint& blueprint, const std::string& name) {
  return blueprint.names.find(weights::Source::of_form({name}));
}

}  // namespace

Result<Places> Places::read(const std::string& folder) {
  KVLANE_ASSIGN(const weights::Config config, weights::Config::read(folder));
  KVLANE_ASSIGN(weights::Blueprint blueprint, config.plan_empty({}));
  Places places;
  places.blueprint_ = std::make_shared<const weights::Blueprint>(std::move(blueprint));
  return places;
}

std::optional<Place> Places::find(const std::string& name) const {
  const weights::Route route = route_by_name(*blueprint_, name).value_or(weights::Route{});
  if (!route.is_for_module() || route.slot == weights::Slot::input_scale) return std::nullopt;
  const weights::Module& module = blueprint_->modules[route.module];
  const bool is_weight = route.slot == weights::Slot::weight;
  const char* other = route.slot == weights::Slot::scale ? "weight_scale" : "bias";
  Place place{.tensor = module.tensor_name(is_weight ? "weight" : other),
              .member = route.members.first,
              .is_stack = route.stacked};
  if (route.stands_in) place.tensor = "lm_head.weight";
  if (module.experts != 0 && !route.stacked) place.expert = route.experts.first;
  for (std::int64_t i = route.members.first; is_weight && i < route.members.end(); ++i) {
    if (!module.members[i].repeats) place.rows.push_back(module.members[i].rows);
  }
  return place;
}

bool Places::is_unused(const std::string& name) const {
  const Result<weights::Route> route = route_by_name(*blueprint_, name);
  return route && route->slot == weights::Slot::skipped;
}

}  // namespace kvlane::feed
