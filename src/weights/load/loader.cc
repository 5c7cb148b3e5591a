#include "weights/load/loader.h"

#include <algorithm>
#include <span>

#include "core/error.h"
#include "core/float_format.h"

namespace kvlane::weights {

Loader::Loader(const Blueprint& blueprint, Storage storage, const Owed& owed, int threads,
               Progress progress)
    : blueprint_(blueprint),
      storage_(std::move(storage)),
      progress_(std::move(progress)),
      intake_(blueprint, owed, &storage_),
      band_writer_(BandWriter::create(storage_, threads)) {}

Result<> Loader::take(const Source& source, Origin origin) {
  KVLANE_ASSIGN(const Admitted admitted, intake_.admit(source, origin));
  if (admitted.route.slot == Slot::skipped) return {};
  is_broken_ = true;  // Also if the caller's progress function throws.
  KVLANE_TRY(put(source, admitted));
  if (admitted.completes) KVLANE_TRY(complete(admitted.route.module));
  is_broken_ = false;
  return {};
}

Result<> Loader::put(const Source& source, const Admitted& admitted) {
  const ShardModule& module = blueprint_.modules[admitted.route.module];
  for (const auto& small : {module.scale, module.vector}) {
    if (small) KVLANE_TRY(storage_.fetch(*small));
  }
  // A view of the very storage that it goes into would change while it is read.
  const bool aliased =
      module.weight && source.overlaps(Extent::of(storage_.data(*module.weight),
                                                  blueprint_.tensors[*module.weight].bytes()));
  KVLANE_ASSIGN(const Source steady, aliased ? source.keep() : Result<Source>(source));
  return write(steady, admitted);
}

Result<> Loader::put_scales(const ShardModule& module, std::int64_t expert, std::int64_t member,
                            const Scales& scales) {
  KVLANE_TRY(storage_.fetch(*module.scale));
  has_written_ = true;
  StoredMember(storage_, module, expert, member).put_scales(scales);
  return {};
}

Result<> Loader::complete(std::int64_t module) {
  const ShardModule& done = blueprint_.modules[module];
  for (const auto& small : {done.scale, done.vector}) {
    if (small) KVLANE_TRY(storage_.put_back(*small));
  }
  ++completed_;
  if (!progress_ || progress_(done.name, completed_, std::ssize(blueprint_.modules))) return {};
  return fail(ErrorKind::cancelled, "the load was cancelled");
}

void Loader::begin_rehearsed(Intake rehearsed) {
  intake_ = std::move(rehearsed);
  is_broken_ = true;
}

bool Loader::is_waiting(std::int64_t module) const {
  const auto found = waiting_.lower_bound({module, 0});
  return found != waiting_.end() && found->first.first == module;
}

Result<> Loader::take_all(const Checkpoint& checkpoint, Origin origin) {
  checkpoint.warnings.log();
  Result<> taken;
  for (const Source& source : checkpoint.tensors) {
    if (taken) taken = take(source, origin);
  }
  if (taken) taken = checkpoint.check_unchanged();
  is_broken_ |= !taken;
  return taken;
}

Result<> Loader::finish(bool first_load) {
  KVLANE_TRY(intake_.check_whole());
  const Result<> written = intake_.write_scales(storage_);
  Result<> stored = written ? storage_.put_back_all() : written;
  has_written_ |= !stored;
  if (stored) intake_.warn(first_load);
  return stored;
}

Result<> Loader::write(const Source& source, const Admitted& admitted) {
  const Route& route = admitted.route;
  if (route.slot == Slot::input_scale) return {};
  const ShardModule& module = blueprint_.modules[route.module];
  const Range experts = held_of(route, module);
  const Source with_axis = source.shape().empty() ? source.flattened() : source;
  for (std::int64_t expert = experts.first; expert < experts.end(); ++expert) {
    has_written_ = true;
    for (std::int64_t member = route.members.first; member < route.members.end(); ++member) {
      const StoredMember to(storage_, module, expert, member);
      const Range rows = module.rows_in(route.members, member);
      if (route.slot == Slot::scale) {
        Scales scales = admitted.scales[expert - experts.first];
        scales.first_row = -rows.first;
        to.put_scales(scales);
        continue;
      }
      const Source whole = of_expert(with_axis, route, expert).narrow(0, rows);
      KVLANE_TRY(route.slot == Slot::vector ? BandWriter::copy_vector(whole, to)
                                            : write_member(whole, to, {route.module, expert}));
    }
    if (route.slot == Slot::weight)
      KVLANE_TRY(keep_waiting({route.module, expert}, route.members.count));
  }
  return {};
}

Result<> Loader::write_member(const Source& whole, const StoredMember& to, ExpertId id) {
  const ShardModule& module = to.module();
  const std::optional<Scheme>& scheme = module.format.scheme;
  if (!scheme || is_fp8(whole.dtype()))
    return band_writer_->copy(to.slice_of(whole), to, std::nullopt);
  if (scheme->granularity != Granularity::tensor) return band_writer_->quantize(whole, to);

  // The amax is the whole tensor's, so that every rank finds the same scale.
  KVLANE_ASSIGN(const float amax, band_writer_->amax(whole));
  Waiting& waiting = waiting_[id];
  waiting.amax = std::max(waiting.amax, amax);
  waiting.slices.emplace_back(to, to.slice_of(whole));
  if (module.format.shared_scale && waiting.slices.size() < module.members.size()) return {};

  const Waiting ready = std::move(waiting_.extract(id).mapped());
  const Scales scales{.block = {kMaxSide, kMaxSide}, .values = {scale_under(*scheme, ready.amax)}};
  KVLANE_TRY(check_storable(scales, module, whole));
  for (const auto& [member, slice] : ready.slices) {
    KVLANE_TRY(
        band_writer_->copy(slice, member, scaling_for(Granularity::tensor, scales.values[0])));
    member.put_scales(scales);
  }
  return {};
}

// A file is read again later; of a caller's tensor, the rank's slice is copied.
Result<> Loader::keep_waiting(const ExpertId& id, std::int64_t newest) {
  const auto found = waiting_.find(id);
  if (found == waiting_.end()) return {};
  for (auto& [member, slice] : std::span(found->second.slices).last(newest)) {
    KVLANE_ASSIGN(slice, slice.keep());
  }
  return {};
}

}  // namespace kvlane::weights
