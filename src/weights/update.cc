#include <mutex>

#include "core/error.h"
#include "core/text.h"
#include "device/after.h"
#include "weights/load/update_state.h"
#include "weights/plan/config.h"

namespace kvlane {

Result<Update> Shard::update(std::string version, Progress progress, const After& after) {
  KVLANE_TRY(check_label("version", version));
  KVLANE_TRY(wait_for(state_->storage.gpu(), after));
  auto update = std::make_shared<weights::UpdateState>();
  update->shard = state_;
  update->version = std::move(version);
  const std::unique_lock lock(state_->mutex);
  if (state_->updating)
    return invalid("another update of this shard is open; commit or abort it first");
  if (state_->offers != 0)
    return invalid("the shard is offered to other replicas; cancel that offer, or wait for it");
  update->loader.emplace(state_->blueprint, state_->storage, state_->owed, state_->threads,
                         [&self = *update, progress = std::move(progress)](auto... event) {
                           return (!progress || progress(event...)) && !self.abort_asked;
                         });
  update->fills_shard = state_->health == weights::Health::empty;
  state_->updating = true;
  return Update(std::move(update));
}

Result<> Update::push(std::string_view name, const TensorView& tensor, const After& after) {
  return state_->run([&]() -> Result<> {
    KVLANE_ASSIGN(const auto source, weights::Source::in_memory(std::string(name), tensor));
    KVLANE_TRY(wait_for(source.gpu(), after));
    return state_->loader->take(source, weights::Origin::push);
  });
}

Result<> Update::load(const std::filesystem::path& folder) {
  return state_->run([&]() -> Result<> {
    const auto origin = weights::Origin::checkpoint;
    KVLANE_ASSIGN(auto checkpoint, weights::Checkpoint::open(folder));
    KVLANE_TRY(weights::reconcile(state_->shard->blueprint, checkpoint));
    KVLANE_TRY(state_->loader->intake().rehearse(checkpoint, origin));
    return state_->loader->take_all(checkpoint, origin);
  });
}

Result<> Update::commit() {
  return state_->run([&] { return state_->commit(); });
}

void Update::abort() {
  state_->abort_asked = true;  // That cancels a call, on this thread or another.
  const std::scoped_lock lock(state_->mutex);
  if (!state_->in_call) state_->abort();
}

}  // namespace kvlane
