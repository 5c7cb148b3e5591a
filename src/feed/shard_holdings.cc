// A shard as an offer: its members are slices of a checkpoint's tensors.
#include <deque>
#include <utility>

#include "core/error.h"
#include "feed/holdings.h"
#include "weights/store/shard_state.h"

namespace kvlane::feed {
namespace {

using weights::ShardModule;
using weights::StoredMember;

// The members that lie in one tensor of a checkpoint with that one.
Range run_of(const weights::Module& module, std::int64_t member) {
  if (module.is_vector()) return {0, std::ssize(module.members)};
  const auto same = [&](std::int64_t other) {
    return other >= 0 && other < std::ssize(module.members) &&
           module.members[other].name == module.members[member].name;
  };
  Range run{member, 1};
  while (same(run.first - 1)) run = {run.first - 1, run.count + 1};
  while (same(run.end())) ++run.count;
  return run;
}

class ShardLister {
 public:
  ShardLister(const weights::ShardState& shard, Holdings& holdings)
      : blueprint_(shard.blueprint),
        storage_(std::make_shared<weights::Storage>(shard.storage)),
        holdings_(holdings) {
    holdings.keep(storage_);
    holdings.keep(floats_);
  }

  Result<> add_module(const ShardModule& module) {
    for (const auto& small :
         {module.scale, module.input_scale, module.is_vector() ? std::nullopt : module.vector}) {
      if (small) KVLANE_TRY(storage_->fetch(*small));
    }
    for (auto expert = module.held_experts.first; expert < module.held_experts.end(); ++expert) {
      for (std::int64_t member = 0; member < std::ssize(module.members); ++member) {
        if (!module.members[member].repeats) KVLANE_TRY(add_member(module, expert, member));
      }
    }
    return {};
  }

  Result<> add_kv_scales() {
    for (const auto& [layer, ids] : blueprint_.kv_scales) {
      const weights::Dims& dims = blueprint_.model.layers[layer];
      // Scales that were never given are 1 for any FP8 dtype, and so are left out.
      bool given = blueprint_.kv_scales_announced || blueprint_.kv_scales_per_head;
      for (const weights::TensorId id : ids) {
        KVLANE_TRY(storage_->fetch(id));
        given |= *storage_->floats(id) != 1;
      }
      if (!given) continue;
      for (const weights::TensorId id : ids) {
        const weights::Dim units = id == ids[0] ? &weights::Dims::heads : &weights::Dims::kv_heads;
        KVLANE_ASSIGN(Range held, held_units(dims, units, blueprint_.ranks));
        if (!blueprint_.kv_scales_per_head) held = {0, 1};
        std::vector values(storage_->floats(id), storage_->floats(id) + held.count);
        for (float& value : values) value /= blueprint_.target.scale_factor();
        KVLANE_TRY(add_floats(blueprint_.tensors[id].name, std::move(values), held.first,
                              blueprint_.kv_scales_per_head ? dims.*units : 1));
      }
    }
    return {};
  }

 private:
  Result<> add_member(const ShardModule& module, std::int64_t expert, std::int64_t member) {
    const StoredMember stored(*storage_, module, expert, member);
    const Range run = run_of(module, member);
    const std::int64_t rows = module.rows_of(run);
    const Range held = stored.member().held;
    const Range place{module.rows_in(run, member).first + held.first, held.count};
    if (module.is_vector()) return add_vector(stored, place, rows);

    const std::string name = module.member_name(expert, member);
    const std::optional<weights::Scheme>& scheme = module.format.scheme;
    const bool has_one_scale = scheme && scheme->granularity == Granularity::tensor;
    Entry entry{
        name + ".weight", stored.dtype(), {rows, module.columns}, Box{place, module.held_columns}};
    if (scheme && !has_one_scale) entry.scales = StoredScales::of(*scheme);
    KVLANE_ASSIGN(Array array, Array::of(stored, storage_->device(), stored.dtype()));
    KVLANE_TRY(holdings_.add(entry, std::move(array),
                             entry.scales ? std::optional(stored) : std::nullopt));
    if (has_one_scale && held.count != 0)
      KVLANE_TRY(add_floats(name + ".weight_scale", {stored.get_scale(0, 0)}, 0, 1));
    if (module.input_scale) {
      const float scale = storage_->floats(*module.input_scale)[expert - module.held_experts.first];
      if (scale != 0) {
        KVLANE_TRY(
            add_floats(name + ".input_scale", {scale / blueprint_.target.scale_factor()}, 0, 1));
      }
    }
    if (!module.has_bias) return {};
    std::vector<float> bias(held.count);
    for (std::int64_t row = 0; row < held.count; ++row) bias[row] = stored.get_bias(row);
    return add_floats(name + ".bias", std::move(bias), place.first, rows);
  }

  Result<> add_vector(const StoredMember& stored, Range place, std::int64_t rows) {
    const ShardModule& module = stored.module();
    Entry entry{module.name, module.layout.vector_dtype, module.tail, whole(module.tail)};
    entry.shape.insert(entry.shape.begin(), rows);
    entry.box.insert(entry.box.begin(), place);
    const TensorView view{stored.place_of_vector(0), entry.dtype, storage_->device(),
                          shape_of(entry.box)};
    KVLANE_ASSIGN(Array array, Array::of(module.name, view));
    return holdings_.add(entry, std::move(array));
  }

  // From `first` on, of a vector of that length.
  Result<> add_floats(const std::string& name, std::vector<float> values, std::int64_t first,
                      std::int64_t length) {
    std::vector<float>& kept = floats_->emplace_back(std::move(values));
    KVLANE_ASSIGN(Array array,
                  Array::of(name, {kept.data(), DType::float32, {}, {std::ssize(kept)}}));
    return holdings_.add({name, DType::float32, {length}, {{first, std::ssize(kept)}}},
                         std::move(array));
  }

  const weights::Blueprint& blueprint_;
  std::shared_ptr<weights::Storage> storage_;  // With its own copies of a GPU's scales and biases.
  Holdings& holdings_;
  std::shared_ptr<std::deque<std::vector<float>>> floats_ =
      std::make_shared<std::deque<std::vector<float>>>();
};

}  // namespace

Result<std::shared_ptr<Holdings>> Holdings::of(std::shared_ptr<const weights::ShardState> shard) {
  auto holdings = std::make_shared<Holdings>(Preface{shard->blueprint.target.rounding()});
  ShardLister lister(*shard, *holdings);
  for (const ShardModule& module : shard->blueprint.modules) KVLANE_TRY(lister.add_module(module));
  KVLANE_TRY(lister.add_kv_scales());
  holdings->keep(std::move(shard));
  return holdings;
}

}  // namespace kvlane::feed
