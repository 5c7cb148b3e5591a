#include <mutex>

#include "core/error.h"
#include "core/text.h"
#include "weights/load/loader.h"
#include "weights/plan/config.h"
#include "weights/store/shard_file.h"
#include "weights/store/shard_state.h"

namespace kvlane {
namespace weights {

Result<std::shared_ptr<ShardState>> ShardState::create(Blueprint blueprint,
                                                       const ShardOptions& options) {
  KVLANE_ASSIGN(const int threads, count_threads(options.threads));
  KVLANE_ASSIGN(Storage storage, Storage::allocate(blueprint, options));
  // NOLINTNEXTLINE(modernize-make-shared): it takes no aggregate in older compilers
  return std::shared_ptr<ShardState>(
      new ShardState{std::move(blueprint), std::move(storage), threads});
}

Result<std::shared_ptr<const void>> ShardState::lend(const Shard& shard) {
  const std::shared_ptr<ShardState>& state = shard.state_;
  const std::shared_lock lock(state->mutex);
  KVLANE_TRY(state->check_usable());
  ++state->offers;
  return std::shared_ptr<const void>(state.get(), [state](const void*) { --state->offers; });
}

std::map<std::string, TensorView> ShardState::views() const {
  std::map<std::string, TensorView> views;
  for (TensorId id = 0; const TensorSpec& spec : blueprint.tensors) {
    views[spec.name] = {.data = storage.data(id++),
                        .dtype = spec.dtype,
                        .device = storage.device(),
                        .shape = spec.shape};
  }
  return views;
}

Result<> ShardState::check_usable() const {
  if (health == Health::damaged) {
    return fail(ErrorKind::corrupt,
                "the shard is unusable: an update failed midway, and none has completed since");
  }
  if (updating) return invalid("the shard is unusable while an update is open");
  if (health == Health::empty)
    return invalid("the shard is unusable until an update has filled it");
  return {};
}

}  // namespace weights

using weights::Health;
using weights::ShardState;

Result<Shard> load_shard(const std::filesystem::path& path, const ShardOptions& options) {
  KVLANE_ASSIGN(const auto request, weights::Request::parse(options));
  if (is_present(path) && !is_folder(path)) {
    KVLANE_ASSIGN(auto state, weights::read_shard_file(path, options, request));
    return ShardState::wrap(std::move(state));
  }
  KVLANE_ASSIGN(const auto config, weights::Config::read(path));
  KVLANE_ASSIGN(const auto checkpoint, weights::Checkpoint::open(path));
  KVLANE_ASSIGN(auto blueprint, config.plan(request, checkpoint.tensors));
  const weights::Owed owed = weights::everything(blueprint);
  const auto origin = weights::Origin::own_checkpoint;
  KVLANE_TRY(weights::Intake(blueprint, owed).rehearse(checkpoint, origin));

  KVLANE_ASSIGN(auto state, ShardState::create(std::move(blueprint), options));
  weights::Loader loader(state->blueprint, state->storage, owed, state->threads, options.progress);
  KVLANE_TRY(loader.take_all(checkpoint, origin));
  KVLANE_TRY(loader.finish(/*first_load=*/true));
  state->health = Health::whole;
  state->version = options.version.value_or("");
  return ShardState::wrap(std::move(state));
}

Result<Shard> create_shard(const std::filesystem::path& folder, const ShardOptions& options) {
  KVLANE_ASSIGN(const auto request, weights::Request::parse(options));
  KVLANE_ASSIGN(const auto config, weights::Config::read(folder));
  KVLANE_ASSIGN(auto blueprint, config.plan_empty(request));
  KVLANE_ASSIGN(auto state, ShardState::create(std::move(blueprint), options));
  state->owed = weights::everything(state->blueprint);
  return ShardState::wrap(std::move(state));
}

Result<std::map<std::string, TensorView>> Shard::tensors() const {
  const std::shared_lock lock(state_->mutex);
  if (state_->health == Health::damaged) KVLANE_TRY(state_->check_usable());
  return state_->views();
}

std::map<std::string, ModuleInfo> Shard::modules() const {
  const weights::Blueprint& blueprint = state_->blueprint;
  std::map<std::string, ModuleInfo> infos;
  for (const weights::ShardModule& module : blueprint.modules) {
    if (module.is_vector()) continue;
    ModuleInfo& info = infos[module.name];
    info.rows = module.local_rows();
    info.columns = module.held_columns.count;
    info.activations = name_of(blueprint.target.activations_of(module.format));
    info.first_expert = module.held_experts.first;
    info.experts = module.experts == 0 ? 0 : module.held_experts.count;
    if (!module.format.scheme) continue;
    info.block_rows = module.layout.block.rows;
    info.block_columns = module.layout.block.columns;
    info.activation_scale_ub = module.format.scheme->activation_scale_ub;
    info.power_of_two_scales = module.format.scheme->power_of_two;
    if (info.activations == "dynamic")
      info.activation_group = module.format.scheme->activation_group;
  }
  return infos;
}

std::string Shard::layout() const { return std::string(state_->blueprint.target.layout_name()); }

std::string Shard::version() const {
  const std::shared_lock lock(state_->mutex);
  return state_->version;
}

bool Shard::usable() const {
  const std::shared_lock lock(state_->mutex);
  return state_->check_usable().has_value();
}

Result<> Shard::save(const std::filesystem::path& file) const {
  const std::shared_lock lock(state_->mutex);
  KVLANE_TRY(state_->check_usable());
  return weights::write_shard_file(file, *state_);
}

}  // namespace kvlane
