#include "weights/intake.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/float_format.h"
#include "core/text.h"
#include "weights/stored_part.h"

namespace kvlane::weights {
namespace {

Marks marks_of(const Route& route, const Source& source) {
  if (route.slot == Slot::weight) return is_fp8(source.dtype()) ? kWeight | kFp8 : kWeight;
  if (route.slot == Slot::vector) return kVector;
  return route.slot == Slot::scale ? kScale : kInputScale;
}

Result<> check_dtype(const Source& source, const Route& route, const ShardModule& module) {
  const bool takes_fp8 = route.slot == Slot::weight && module.format.scheme;
  if (is_wide(source.dtype()) || (takes_fp8 && source.dtype() == DType::float8_e4m3fn)) return {};
  const bool kept_wide = source.dtype() == DType::float8_e4m3fn;
  return fail(kept_wide ? ErrorKind::mismatch : ErrorKind::unsupported,
              "{} is {}, but must be float32, float16{}", source.label(), source.dtype_name(),
              kept_wide   ? " or bfloat16: the shard keeps it unquantized"
              : takes_fp8 ? ", bfloat16 or float8_e4m3fn"
                          : " or bfloat16");
}

// Scales have their shapes checked as they are read.
Result<> check_form(const Source& source, const Route& route, const ShardModule& module) {
  const Shape shape = source.shape();
  Shape wanted = shape;
  if (route.slot == Slot::weight || route.slot == Slot::vector) {
    KVLANE_TRY(check_dtype(source, route, module));
    wanted = {module.rows_of(route.parts)};
    if (route.slot == Slot::weight) wanted.push_back(module.columns);
    if (route.stacked) wanted.insert(wanted.begin(), module.experts);
  } else if (!module.format.scheme) {
    return fail(ErrorKind::mismatch, "{} is a scale, but {} has no FP8 weight", source.label(),
                module.name);
  } else if (route.stacked && !shape.empty()) {
    wanted[0] = module.experts;
  }
  if (shape == wanted) return {};
  return fail(ErrorKind::mismatch, "{} has shape {}, but config.json makes it {}", source.label(),
              format_shape(shape), format_shape(wanted));
}

bool is_for_module(const Route& route) {
  return route.slot != Slot::skipped && route.slot != Slot::kv_scale;
}

}  // namespace

Source of_expert(const Source& source, const Route& route, std::int64_t expert) {
  return route.stacked && !source.shape().empty() ? source.select(expert) : source;
}

Result<Admitted> Intake::admit(const Source& source, Origin origin) {
  KVLANE_ASSIGN(const Route route, blueprint_->names.find(source));
  if (route.slot == Slot::kv_scale)
    KVLANE_TRY(kv_scales_.stage(route, source, origin != Origin::push));
  if (!is_for_module(route)) return Admitted{};
  const ShardModule& module = blueprint_->modules[route.module];
  if (route.slot == Slot::input_scale && !module.input_scale) return Admitted{};
  if (route.stands_in && arrivals_.has(route, kWeight)) {
    if (!is_fp8(source.dtype())) KVLANE_TRY(check_form(source, route, module));
    return Admitted{};
  }

  Admitted admitted{.route = route};
  KVLANE_TRY(check_form(source, route, module));
  if (module.role == Role::embedding && std::exchange(head_stood_in_, route.stands_in))
    return admitted;
  const Marks marks = marks_of(route, source);
  KVLANE_TRY(arrivals_.check(route, marks, source));
  if (route.slot == Slot::scale) KVLANE_TRY(admit_scales(source, origin, admitted));
  if (route.slot == Slot::input_scale) KVLANE_TRY(admit_input_scales(source, route));
  admitted.completes = arrivals_.add(route, marks);
  return admitted;
}

Result<> Intake::admit_scales(const Source& source, Origin origin, Admitted& admitted) {
  const Route& route = admitted.route;
  const ShardModule& module = blueprint_->modules[route.module];
  const Range experts = held_of(route, module);
  std::map<ExpertId, float> shared;
  for (std::int64_t expert = experts.first; expert < experts.end(); ++expert) {
    KVLANE_ASSIGN(Scales scales, Scales::read(of_expert(source, route, expert),
                                              *module.format.scheme, module.rows_of(route.parts),
                                              module.columns, origin != Origin::own_checkpoint));
    KVLANE_TRY(check_storable(scales, module, source));
    if (module.format.shared_scale) {
      const auto earlier = shared_scales_.find({route.module, expert});
      if (earlier != shared_scales_.end() && earlier->second != scales.values[0]) {
        return fail(
            ErrorKind::mismatch,
            "{} is {}, and another part's is {}; the shard has one scale for all of {}, and "
            "nothing is rounded twice",
            source.label(), scales.values[0], earlier->second, module.name);
      }
      shared[{route.module, expert}] = scales.values[0];
    }
    admitted.scales.push_back(std::move(scales));
  }
  shared_scales_.merge(shared);
  return {};
}

Result<> Intake::admit_input_scales(const Source& source, const Route& route) {
  const std::int64_t count = count_elements(source.shape());
  if (count != 1 && count != route.experts.count) {
    return fail(ErrorKind::mismatch, "{} has shape {}, but must be one value", source.label(),
                format_shape(source.shape()));
  }
  KVLANE_ASSIGN(const std::vector<float> values, read_divisors(source));
  const Range experts = held_of(route, blueprint_->modules[route.module]);
  for (std::int64_t expert = experts.first; expert < experts.end(); ++expert) {
    float& largest = input_scales_[{route.module, expert}];
    largest = std::max(largest, values[count == 1 ? 0 : expert]);
  }
  return {};
}

Result<std::vector<const Source*>> Intake::rehearse(std::span<const Source> sources, Origin origin,
                                                    const Path& checkpoint) const {
  std::vector<const Source*> order;
  for (const Source& source : sources) order.push_back(&source);
  // A tied head goes last, so that it is read only if the embedding was absent.
  std::ranges::stable_partition(order, [&](const Source* source) {
    return !blueprint_->names.find(*source).value_or(Route{}).stands_in;
  });
  Intake rehearsal = *this;
  std::set<std::int64_t> touched;
  const Source* repeated = nullptr;
  for (const Source* next : order) {
    const Source& source = *next;
    KVLANE_ASSIGN(const Route route, blueprint_->names.find(source));
    if (is_for_module(route)) touched.insert(route.module);
    const Result<Admitted> admitted = rehearsal.admit(source, origin);
    if (admitted) continue;
    // A repeat is reported last, when it is known what is missing in its place.
    if (!is_for_module(route) || !rehearsal.arrivals_.has(route, marks_of(route, source))) {
      return admitted.error();
    }
    if (repeated == nullptr) repeated = &source;
  }
  if (repeated != nullptr) KVLANE_TRY(rehearsal.admit(*repeated, origin));
  const bool whole = origin == Origin::own_checkpoint;
  for (std::int64_t module = 0; module < std::ssize(blueprint_->modules); ++module) {
    if (!whole && !touched.contains(module)) continue;
    KVLANE_TRY(
        within(printable(checkpoint.native()), rehearsal.arrivals_.check_whole(module, whole)));
  }
  return order;
}

Result<> Intake::check_whole() const {
  for (std::int64_t module = 0; module < std::ssize(blueprint_->modules); ++module) {
    KVLANE_TRY(arrivals_.check_whole(module, /*owed_too=*/true));
  }
  return {};
}

Result<> Intake::write_scales(Storage& storage) const {
  for (const auto& [id, scale] : input_scales_) {
    const ShardModule& module = blueprint_->modules[id.first];
    KVLANE_TRY(storage.fetch(*module.input_scale));
    storage.floats(*module.input_scale)[id.second - module.held_experts.first] =
        scale * blueprint_->target.scale_factor();
  }
  return kv_scales_.write(storage);
}

}  // namespace kvlane::weights
