#include <mutex>
#include <optional>

#include "core/error.h"
#include "core/text.h"
#include "weights/checkpoint.h"
#include "weights/loader.h"
#include "weights/shard_state.h"

namespace kvlane {
namespace weights {

struct UpdateState {
  ~UpdateState() { abort(); }

  // Runs one of the update's calls.
  template <class Step>
  Result<> run(Step step) {
    const std::scoped_lock lock(mutex);
    if (in_call) return invalid("an update can't be called from its own progress function");
    if (loader && loader->is_broken()) abort();
    if (!loader) return invalid("the update to version {} has ended", quote(version));
    const std::unique_ptr<bool, void (*)(bool*)> reset(&in_call, [](bool* flag) { *flag = false; });
    in_call = true;
    Result<> result = step();
    if (loader && loader->is_broken()) abort();
    return result;
  }

  Result<> commit() {
    Result<> finished = loader->finish();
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
  std::recursive_mutex mutex;
  bool in_call = false;
  std::optional<Loader> loader;  // Until the update ends.
};

}  // namespace weights

Result<Update> Shard::update(std::string version, Progress progress) {
  KVLANE_TRY(check_label("version", version));
  auto update = std::make_shared<weights::UpdateState>();
  update->shard = state_;
  update->version = std::move(version);
  const std::unique_lock lock(state_->mutex);
  if (state_->updating)
    return invalid("another update of this shard is open; commit or abort it first");
  update->loader.emplace(state_->blueprint, state_->storage, state_->owed, state_->threads,
                         std::move(progress));
  state_->updating = true;
  return Update(std::move(update));
}

Result<> Update::push(std::string_view name, const TensorView& tensor) {
  return state_->run([&]() -> Result<> {
    KVLANE_ASSIGN(const auto source, weights::Source::in_memory(std::string(name), tensor));
    return state_->loader->take(source, weights::Origin::push);
  });
}

Result<> Update::load(const std::filesystem::path& folder) {
  return state_->run([&]() -> Result<> {
    const auto origin = weights::Origin::checkpoint;
    KVLANE_ASSIGN(const auto tensors, weights::open_checkpoint(folder));
    KVLANE_TRY(state_->loader->intake().rehearse(tensors, origin, folder));
    return state_->loader->take_all(tensors, origin);
  });
}

Result<> Update::commit() {
  return state_->run([&] { return state_->commit(); });
}

void Update::abort() {
  // It fails only if there is nothing to abort, or from within one of the update's own calls.
  std::ignore = state_->run([&] {
    state_->abort();
    return Result<>();
  });
}

}  // namespace kvlane
