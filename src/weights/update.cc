#include <mutex>
#include <optional>

#include "core/error.h"
#include "core/text.h"
#include "device/after.h"
#include "weights/load/loader.h"
#include "weights/plan/config.h"
#include "weights/store/shard_state.h"

namespace kvlane {
namespace weights {

struct UpdateState {
  ~UpdateState() { abort(); }

  // Runs one of the update's calls.
  template <class Step>
  Result<> run(Step step) {
    const std::scoped_lock lock(mutex);
    if (in_call) return invalid("an update can't be called from its own progress function");
    if (!loader) return invalid("the update to version {} has ended", quote(version));
    struct Call {
      UpdateState& update;
      ~Call() {  // Also when the progress function throws.
        update.in_call = false;
        if (update.loader && update.loader->is_broken()) update.abort();
      }
    };
    in_call = true;
    const Call call{*this};
    return step();
  }

  Result<> commit() {
    Result<> finished = loader->finish(fills_shard);
    const std::unique_lock lock(shard->mutex);
    if (!finished) {
      if (shard->health == Health::damaged) {
        finished.error().message += " (all that a failed update wrote must be written again)";
      }
      end();
      return finished;
    }
    shard->health = Health::whole;
    shard->version = version;
    shard->owed.clear();
    shard->updating = false;
    loader.reset();
    return {};
  }

  void abort() {
    if (!loader) return;
    const std::unique_lock lock(shard->mutex);
    end();
  }

  // Without success. Needs the shard's mutex.
  void end() {
    if (loader->has_written() && shard->health != Health::empty) {
      shard->health = Health::damaged;
      shard->owed = loader->intake().arrivals().owed_after_failure();
    }
    shard->updating = false;
    loader.reset();
  }

  std::shared_ptr<ShardState> shard;
  std::string version;
  bool fills_shard = false;  // It was empty.
  std::recursive_mutex mutex;
  bool in_call = false;
  bool abort_asked = false;
  std::optional<Loader> loader;  // Until the update ends.
};

}  // namespace weights

Result<Update> Shard::update(std::string version, Progress progress, const After& after) {
  KVLANE_TRY(check_label("version", version));
  KVLANE_TRY(wait_for(state_->storage.gpu(), after));
  auto update = std::make_shared<weights::UpdateState>();
  update->shard = state_;
  update->version = std::move(version);
  const std::unique_lock lock(state_->mutex);
  if (state_->updating)
    return invalid("another update of this shard is open; commit or abort it first");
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
  const std::scoped_lock lock(state_->mutex);
  state_->abort_asked = true;  // From within the progress function, that cancels the call.
  if (!state_->in_call) state_->abort();
}

}  // namespace kvlane
