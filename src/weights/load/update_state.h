// What the copies of an Update share.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "core/error.h"
#include "core/text.h"
#include "weights/load/loader.h"
#include "weights/store/shard_state.h"

namespace kvlane::weights {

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
  std::atomic<bool> abort_asked = false;
  std::optional<Loader> loader;  // Until the update ends.
};

}  // namespace kvlane::weights
