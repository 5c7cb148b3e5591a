#include "weights/load/intake.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/float_format.h"
#include "core/text.h"
#include "weights/plan/tied_head.h"
#include "weights/store/stored_member.h"

namespace kvlane::weights {
namespace {

Marks marks_of(const Route& route, const Source& source) {
  if (route.slot == Slot::weight) return is_fp8(source.dtype()) ? kWeight | kFp8 : kWeight;
  if (route.slot == Slot::vector) return kVector;
  return route.slot == Slot::scale ? kScale : kInputScale;
}

Result<> check_dtype(const Source& source, const Route& route, const ShardModule& module) {
  if (module.dtype == DType::int32) {
    if (source.holds_integers()) return {};
    return fail(ErrorKind::unsupported, "{} is {}, but must be int32 or int64", source.label(),
                source.dtype_name());
  }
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
    wanted = {module.rows_of(route.members)};
    if (route.slot == Slot::weight) wanted.push_back(module.columns);
    if (route.transposed) std::ranges::reverse(wanted);
    if (route.stacked) wanted.insert(wanted.begin(), module.experts);
    wanted.insert(wanted.end(), module.tail.begin(), module.tail.end());
    if (shape.empty() && wanted == Shape{1}) return {};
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

Result<> check_zero_point(const Source& source) {
  KVLANE_ASSIGN(const bool zero, source.is_zero());
  if (zero) return {};
  return fail(ErrorKind::unsupported, "{} is not 0; kvlane reads scales without zero points",
              source.label());
}

Result<std::vector<float>> read_input_scales(const Source& source, const Route& route) {
  const std::int64_t count = count_elements(source.shape());
  if (count == 1 || count == route.experts.count) return source.read_floats();
  return fail(ErrorKind::mismatch, "{} has shape {}, but must be one value", source.label(),
              format_shape(source.shape()));
}

}  // namespace

Error cannot_tie(const Source& source, std::string_view fault) {
  return fail(ErrorKind::mismatch,
              "{} {}, but the shard has one matrix for {} and {}; for a head of its own, make the "
              "shard with tie_word_embeddings false",
              source.label(), fault, quote(kEmbeddingName), quote(kHeadName));
}

Source of_expert(const Source& source, const Route& route, std::int64_t expert) {
  if (!route.stacked || source.shape().empty()) return source;
  return route.transposed ? source.select(expert).transposed() : source.select(expert);
}

Result<Admitted> Intake::admit(const Source& source, Origin origin, bool brings_scales) {
  KVLANE_ASSIGN(const Route route, blueprint_->names.find(source));
  if (route.slot == Slot::kv_scale)
    KVLANE_TRY(kv_scales_.stage(route, source, origin != Origin::push, warnings_));
  if (route.slot == Slot::zero_point) KVLANE_TRY(check_zero_point(source));
  if (route.slot == Slot::skipped) warnings_.add(route.reason, source.name());
  if (!route.is_for_module()) return Admitted{};
  const ShardModule& module = blueprint_->modules[route.module];
  if (route.slot == Slot::input_scale && !module.input_scale) {
    warnings_.add("skipped, as the module's activations are not static", source.name());
    return Admitted{};
  }
  if (route.stands_in && (route.slot == Slot::scale || is_fp8(source.dtype())))
    return cannot_tie(source, "is of an FP8 head");
  KVLANE_TRY(check_form(source, route, module));
  if (origin != Origin::pull && is_second_of_tied(route)) {
    KVLANE_TRY(admit_second_of_tied(source, route, origin));
    return Admitted{};
  }

  Admitted admitted{.route = route};
  const Marks marks = marks_of(route, source) | (brings_scales ? kScale : 0);
  KVLANE_TRY(arrivals_.check(route, marks, source));
  if (route.slot == Slot::scale) KVLANE_TRY(admit_scales(source, origin, admitted));
  if (route.slot == Slot::input_scale) KVLANE_TRY(admit_input_scales(source, route));
  if (module.role == Role::embedding && blueprint_->model.dims.tied != 0)
    tied_ = {route.stands_in, source.file() == nullptr ? std::nullopt : std::optional(source)};
  admitted.completes = arrivals_.add(route, marks);
  return admitted;
}

bool Intake::is_second_of_tied(const Route& route) const {
  return tied_ && tied_->alone && route.slot == Slot::weight && route.stands_in != tied_->is_head &&
         blueprint_->modules[route.module].role == Role::embedding;
}

// Of a tensor that was pushed, only the rank's rows are left to compare with.
Result<> Intake::admit_second_of_tied(const Source& source, const Route& route, Origin origin) {
  const ShardModule& module = blueprint_->modules[route.module];
  const DType dtype = module.layout.dtype;
  const Range held = module.members[0].held;
  bool same = true;  // The blueprint of its own checkpoint is tied only if they are.
  if (tied_->in_file && origin != Origin::own_checkpoint) {
    KVLANE_ASSIGN(same, same_values(*tied_->in_file, source, dtype));
  } else if (!tied_->in_file && held.count != 0) {
    const TensorView rows{
        storage_->data(*module.weight), dtype, storage_->device(), {held.count, module.columns}};
    KVLANE_ASSIGN(const Source stored, Source::in_memory(module.name, rows));
    KVLANE_ASSIGN(same, same_values(stored, source.narrow(0, held), dtype));
  }
  if (!same)
    return cannot_tie(source,
                      route.stands_in ? "differs from the embedding" : "differs from the head");
  tied_->alone = false;
  return {};
}

Result<> Intake::admit_scales(const Source& source, Origin origin, Admitted& admitted) {
  const Route& route = admitted.route;
  const ShardModule& module = blueprint_->modules[route.module];
  const Range experts = held_of(route, module);
  std::map<ExpertId, float> shared;
  for (std::int64_t expert = experts.first; expert < experts.end(); ++expert) {
    KVLANE_ASSIGN(Scales scales, Scales::read(of_expert(source, route, expert),
                                              *module.format.scheme, module.rows_of(route.members),
                                              module.columns, origin != Origin::own_checkpoint));
    KVLANE_TRY(check_storable(scales, module, source));
    if (module.format.shared_scale) {
      const auto earlier = shared_scales_.find({route.module, expert});
      if (earlier != shared_scales_.end() && earlier->second != scales.values[0]) {
        return fail(
            ErrorKind::mismatch,
            "{} is {}, and another member's is {}; the shard has one scale for all of {}, and "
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
  const ShardModule& module = blueprint_->modules[route.module];
  const Range experts = held_of(route, module);
  if (experts.count <= 0) return {};
  const bool needed = blueprint_->needs_input_scale(module);
  const Result<std::vector<float>> read = read_input_scales(source, route);
  if (needed && !read) return read.error();
  std::vector<float> values(experts.count);
  for (std::int64_t i = 0; read && i < experts.count; ++i) {
    values[i] = (*read)[read->size() == 1 ? 0 : experts.first + i];
    if (needed) KVLANE_TRY(check_scale(source, values[i], /*or_zero=*/false));
  }
  if (!std::ranges::all_of(values, is_divisor))
    warnings_.add("these are no valid input scales, but this path doesn't use them", source.name());
  for (std::int64_t expert = experts.first; const float value : values) {
    InputScale& scale = input_scales_[{route.module, expert++}];
    if (is_divisor(value))
      scale = {std::max(scale.largest, value), scale.members + route.members.count};
  }
  return {};
}

Result<> Intake::rehearse(const Checkpoint& checkpoint, Origin origin) const {
  Intake rehearsal = *this;
  std::set<std::int64_t> touched;
  const Source* repeated = nullptr;
  for (const Source& source : checkpoint.tensors) {
    KVLANE_ASSIGN(const Route route, blueprint_->names.find(source));
    if (route.is_for_module()) touched.insert(route.module);
    const Result<Admitted> admitted = rehearsal.admit(source, origin);
    if (admitted) continue;
    // A repeat is reported last, when it is known what is missing in its place.
    if (!route.is_for_module() || !rehearsal.arrivals_.has(route, marks_of(route, source))) {
      return admitted.error();
    }
    if (repeated == nullptr) repeated = &source;
  }
  if (repeated != nullptr) KVLANE_TRY(rehearsal.admit(*repeated, origin));
  const bool whole = origin == Origin::own_checkpoint;
  for (std::int64_t module = 0; module < std::ssize(blueprint_->modules); ++module) {
    if (!whole && !touched.contains(module)) continue;
    KVLANE_TRY(within(printable(checkpoint.path.native()),
                      rehearsal.arrivals_.check_whole(module, whole)));
  }
  return {};
}

Result<> Intake::check_whole() const {
  for (std::int64_t module = 0; module < std::ssize(blueprint_->modules); ++module) {
    KVLANE_TRY(arrivals_.check_whole(module, /*owed_too=*/true));
  }
  return {};
}

Result<> Intake::write_scales(Storage& storage) {
  for (const auto& [id, scale] : input_scales_) {
    const ShardModule& module = blueprint_->modules[id.first];
    KVLANE_TRY(storage.fetch(*module.input_scale));
    storage.floats(*module.input_scale)[id.second - module.held_experts.first] =
        scale.members == std::ssize(module.members)
            ? scale.largest * blueprint_->target.scale_factor()
            : 0;
  }
  return kv_scales_.write(storage, warnings_);
}

void Intake::warn_of_head() {
  if (tied_ && tied_->is_head && tied_->alone)
    warnings_.add("it replaces the embedding too, to which the shard ties it", kHeadName);
  if (!blueprint_->model.was_tied) return;
  // The embedding is the first module, and the head the last.
  const bool embedding = arrivals_.has({.module = 0}, kWeight);
  if (embedding == arrivals_.has({.module = std::ssize(blueprint_->modules) - 1}, kWeight)) return;
  warnings_.add("left as it was, as the shard has a head of its own despite tie_word_embeddings",
                embedding ? kHeadName : kEmbeddingName);
}

void Intake::warn(bool first_load) {
  if (first_load) {
    arrivals_.warn_of_absent(warnings_);
    kv_scales_.warn_of_absent(warnings_);
  } else {
    warn_of_head();
  }
  warnings_.log();
}

}  // namespace kvlane::weights
